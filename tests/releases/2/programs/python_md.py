from runtime import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    results = llm.generate(["Once upon a time", {"prompt_token_ids": [1, 2, 3]}], SamplingParams(max_tokens=32))
    print(results[0].outputs[0].text)
    llm.chat([{"role": "user", "content": "Hello"}], chat_template_kwargs={"enable_thinking": False})
    print(llm.stats())
