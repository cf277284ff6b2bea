"""Constrained decoding: whether varied schemas are met, what masks cost, and what forced tokens gain."""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jsonschema

from bench.common import SMOL, Row, parse, parser_for, report
from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.model.config import DTYPES
from runtime.planning.timing import start_decoding

Schema = dict[str, Any]
_LEAVES: dict[str, Schema] = {
    "name": {"type": "string"},
    "city": {"type": "string"},
    "title": {"type": "string", "minLength": 3, "maxLength": 40},
    "nickname": {"type": ["string", "null"]},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    "born": {"type": "string", "format": "date"},
    "email": {"type": "string", "format": "email"},
    "count": {"type": "integer"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "dozens": {"type": "integer", "multipleOf": 12},
    "price": {"type": "number"},
    "score": {"type": "number", "exclusiveMinimum": -1, "maximum": 1},
    "active": {"type": "boolean"},
    "colour": {"enum": ["red", "green", "bleu foncé"]},
    "version": {"const": 2},
    "id": {"anyOf": [{"type": "integer"}, {"type": "string", "maxLength": 12}]},
    "point": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}], "items": False},
    "owner": {"$ref": "#/$defs/person"},
}
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "parent": {"$ref": "#/$defs/person"}}}
_THREE_FIELDS = {"type": "object", "properties": {name: _LEAVES[name] for name in ("name", "age", "city")}}
_THREE_FIELDS["required"] = ["name", "age", "city"]
_PEOPLE = [
    "Maria Gonzalez, 34, lives in San Diego.",
    "At 58, Tom Whitfield has never left Manchester.",
    "Aiko Tanaka is a 27-year-old nurse from Osaka.",
    "Pierre Dubois moved to New Orleans when he turned 41.",
]


def random_object(draw: random.Random, depth: int = 2) -> Schema:
    properties = {name: _LEAVES[name] for name in draw.sample(sorted(_LEAVES), draw.randint(1, 4))}
    if depth and draw.random() < 0.3:
        properties["details"] = random_object(draw, depth - 1)
    if depth and draw.random() < 0.4:
        items = random_object(draw, 0) if draw.random() < 0.5 else draw.choice(list(_LEAVES.values()))
        bounds = draw.choice([{}, {"minItems": 1}, {"maxItems": 3}])
        properties["items"] = {"type": "array", "items": items} | bounds
    required = [name for name in properties if draw.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required}


def asking(text: str) -> Row:
    return {"messages": [{"role": "user", "content": text}]}


def is_met(schema: Schema, text: str) -> bool:
    return jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(json.loads(text))


def validity(llm: LLM, count: int, max_tokens: int) -> list[Row]:
    """Those that refer to `_PERSON` are counted apart: a comma there always opens one more level."""
    draw = random.Random(0)
    objects = [random_object(draw) for _ in range(count)]
    schemas = [each | {"$defs": {"person": _PERSON}} for each in objects]
    prompts = [asking(f"Write one short JSON record with {', '.join(schema['properties'])}.") for schema in schemas]
    params = [
        SamplingParams(temperature=1, seed=seed, max_tokens=max_tokens, structured_outputs={"json": schema})
        for seed, schema in enumerate(schemas)
    ]
    counts = {"not recursive": Counter[str](), "recursive": Counter[str]()}
    for own, schema, result in zip(objects, schemas, llm.generate(prompts, params), strict=True):
        output = result.outputs[0]
        ended = output.finish_reason == "stop"
        outcome = {"schemas": 1, "ended with stop": ended, "of those, valid": ended and is_met(schema, output.text)}
        outcome["failed"] = output.finish_reason == "error"
        kind = "recursive" if "$ref" in json.dumps(own) else "not recursive"
        counts[kind].update({name: int(happened) for name, happened in outcome.items()})
    return [{"kind": kind, **each} for kind, each in counts.items()]


def gain(llm: LLM, people: Sequence[str], repeats: int) -> Row:
    """One request at a time, after its first token. Free text runs for as many tokens as the record did."""
    seconds, tokens, forced = {"schema": 0.0, "free": 0.0}, 0, 0

    def timed(name: str, prompt: Row, params: SamplingParams) -> tuple[int, int]:
        (result,) = llm.generate([prompt], params)
        seconds[name] += (result.metrics.finished_time or 0) - (result.metrics.first_token_time or 0)
        return len(result.outputs[0].token_ids), result.metrics.accepted_tokens

    for person in list(people) * repeats:
        prompt = asking(f"{person} Give the name, age and city as JSON.")
        params = SamplingParams(temperature=0, max_tokens=64, structured_outputs={"json": _THREE_FIELDS})
        length, accepted = timed("schema", prompt, params)
        timed("free", prompt, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True))
        tokens, forced = tokens + length - 1, forced + accepted
    rates = {f"{name}, tokens/s": tokens / each for name, each in seconds.items()}
    return rates | {"ratio": seconds["free"] / seconds["schema"], "share of tokens forced": forced / tokens}


def cost(options: EngineOptions, batch: int, steps: int, repeats: int) -> list[Row]:
    """Steps with and without masks, in turn. These grammars force nothing, so both have the same rows."""
    free = SamplingParams(temperature=1, seed=0, max_tokens=steps + 8, ignore_eos=True)
    constraints = {
        "none": None,
        "within a JSON string": {"json": {"type": "string", "minLength": 16 * steps}},
        "a list of numbers": {"grammar": "start: /[0-9]{1,3}/ (/[,;] ?/ /[0-9]{1,3}/)*"},
    }
    prompts = [asking(f"Story {index}:") for index in range(batch)]
    times = {name: list[float]() for name in constraints}
    with closing(Frontend(replace(options, max_num_seqs=batch))) as frontend:
        for _ in range(repeats):
            for name, constraint in constraints.items():
                start_decoding(frontend, prompts, replace(free, structured_outputs=constraint))
                for _ in range(steps):
                    started = time.perf_counter()
                    frontend.step()
                    times[name].append(time.perf_counter() - started)
                while frontend.busy:
                    frontend.step()
    medians = {name: statistics.median(each) for name, each in times.items()}
    return [
        {"constraint": name, "ms a step": 1e3 * each, "added, %": 100 * (each / medians["none"] - 1)}
        for name, each in medians.items()
    ]


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint with a chat template")
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=256, help="for each of them")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=8)
    return parse(parser, schemas=2, max_tokens=8, batch=2, steps=2, repeats=1)


def main() -> None:
    args = arguments()
    options = {"model": args.model, "dtype": args.dtype, "device": args.device, "kv_cache_tokens": 16384}
    tables = {}
    with LLM(**options) as llm:
        tables["Random schemas at temperature 1"] = validity(llm, args.schemas, args.max_tokens)
        tables["Three typed fields at batch 1"] = [gain(llm, _PEOPLE[: 1 if args.tiny else None], args.repeats)]
    tables[f"A step at batch {args.batch}"] = cost(EngineOptions(**options), args.batch, args.steps, args.repeats)
    report(args, tables)


if __name__ == "__main__":
    main()
