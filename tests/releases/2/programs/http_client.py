"""Streams a chat reply from `python -m runtime.serve`: python examples/http_client.py http://127.0.0.1:8000"""

import os
import sys

from openai import OpenAI


def main(address: str) -> None:
    client = OpenAI(base_url=f"{address}/v1", api_key=os.environ.get("OUTRIDER_API_KEY", "unused"))
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Hello"}],
        temperature=0,
        max_tokens=24,
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content, end="", flush=True)
    print()


if __name__ == "__main__":
    main(sys.argv[1])
