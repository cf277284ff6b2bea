"""Extracts a record from each row of a CSV file, under a schema: python examples/extract.py MODEL

The command that it runs can be typed as well. On a large file, add `-o OUTPUT --resume`.
"""

import json
import subprocess
import sys
from pathlib import Path

REVIEWS = Path(__file__).with_name("reviews.csv")
TEMPLATE = "Here is a review of a {product}. Give its sentiment and its stars as JSON.\n\n{review}"
SCHEMA = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "neutral", "negative"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["sentiment", "stars"],
}


def main(model: str) -> None:
    command = [sys.executable, "-m", "runtime", "generate", model, "--input", str(REVIEWS), "--ordered"]
    command += ["--chat", "--prompt-template", TEMPLATE, "--temperature", "0"]
    command += ["--structured-outputs", json.dumps({"json": SCHEMA})]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    for row in map(json.loads, output.splitlines()):
        record = row["parsed"]
        print(row["id"], row["metadata"]["product"], record["sentiment"], record["stars"])


if __name__ == "__main__":
    main(sys.argv[1])
