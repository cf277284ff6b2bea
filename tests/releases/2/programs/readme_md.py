from runtime import LLM, SamplingParams  # the names are vLLM's

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    print(llm.generate("Once upon a time", SamplingParams(max_tokens=32))[0].outputs[0].text)
