"""A grammar lets through the sentences that its dialect says, and no others."""

import itertools
import json
import random

import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from runtime import SamplingParams
from runtime.api.text.structured.depth import MAX_PARTS
from runtime.api.text.structured.gbnf import conflicts
from runtime.api.text.structured.grammars import answer_grammar
from runtime.model.sampling.params import StructuredOutputsParams
from runtime.sequences.constraints import Output
from tests.support import EOS, frontend_of

LONGEST = 5
ALL_TEXTS = ["".join(each) for size in range(LONGEST + 1) for each in itertools.product("abc", repeat=size)]


def admitted_by(llm, **structure):
    """Makes the test of whether a constraint's masks let a text through and then let it end."""
    intake = frontend_of(llm).intake
    constraint = intake.prepare("a", SamplingParams(structured_outputs=structure)).samples[0].sequence.constraint

    def test(text):
        tokens, fresh = [*intake.tokenizer.encode(text, False), EOS], constraint.fresh()
        masks = (fresh.mask(Output(tokens, 0, end, end)) for end in range(len(tokens)))
        return all(mask[token // 8] >> token % 8 & 1 for mask, token in zip(masks, tokens, strict=True))

    return test


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def repeated(texts, least, most):
    powers = itertools.accumulate([texts] * most, joined, initial={""})
    return set().union(*list(powers)[least:])


def random_expression(draw, names, depth):
    """Its GBNF, and a function from the short sentences of each rule to its own."""
    kinds = ["literal", "class", "rule", *(["then", "or", "repeat", "list"] * 2 if depth else [])]
    kind = draw.choice(kinds)
    if kind == "literal":
        text = "".join(draw.choices("abc", k=draw.randint(0, 3)))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        spelled, letters = draw.choice([("[ab]", "ab"), ("[^a]", "bc"), (".", "abc"), ("[b-c]", "bc")])
        return spelled, lambda rules: set(letters)
    if kind == "rule":
        name = draw.choice(names)
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = (random_expression(draw, names, depth - 1) for _ in range(2))
    if kind == "then":
        return f"({left} {right})", lambda rules: joined(of_left(rules), of_right(rules))
    if kind == "or":
        return f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)
    if kind == "list":
        name = draw.choice(names)
        return f"({name} ({left} {name})*)", lambda rules: joined(
            rules[name], repeated(joined(of_left(rules), rules[name]), 0, LONGEST)
        )
    operator, least, most = draw.choice([("*", 0, 6), ("+", 1, 6), ("?", 0, 1), ("{2}", 2, 2), ("{1,3}", 1, 3)])
    return left + operator, lambda rules: repeated(of_left(rules), least, most)


def random_grammar(seed):
    """Its GBNF, and its sentences over a, b and c of up to LONGEST characters. Every rule has a sentence."""
    draw, names = random.Random(seed), ["root", "start", "a-rule"]
    bodies = {name: random_expression(draw, names[index // 2 :], 3) for index, name in enumerate(names)}
    sentences, before = {name: {"cab"} for name in names}, None
    while sentences != before:
        before, sentences = sentences, {name: {"cab"} | of_body(sentences) for name, (_, of_body) in bodies.items()}
    return "\n".join(f'{name} ::= {body} | "cab"' for name, (body, _) in bodies.items()), sentences["root"]


@pytest.mark.parametrize("seed", range(25))
def test_gbnf_has_exactly_its_sentences(llm, seed):
    grammar, sentences = random_grammar(seed)
    assert set(filter(admitted_by(llm, grammar=grammar), ALL_TEXTS)) == sentences, grammar


SUMS = r"""
# Space may follow a number, and a line break also ends each line.
root ::= (sum "\n")+
sum ::= value
      | value "+" sum
value ::= [0-9]+ [ \n]* | "(" sum ")"
"""


@pytest.mark.parametrize("most_steps", [conflicts.MAX_STEPS, 0], ids=["analysed", "too large to analyse"])
def test_gbnf_has_no_greedy_lexer(llm, monkeypatch, most_steps):
    monkeypatch.setattr(conflicts, "MAX_STEPS", most_steps)
    test = admitted_by(llm, grammar=f"{SUMS}# {most_steps}")  # the comment keeps the two out of the cache
    assert all(map(test, ["1\n", "12 +(3\n)\n4 \n\n"])) and not any(map(test, ["", "1", "(1\n", "1 2\n"]))


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "(" root* ")" | "\'" [^\']* "\'"',
        'root ::= "<a>" (root | text)* "</a>"\ntext ::= ([^<&] | "&lt;")+',
        'root ::= "<a>" inner "</a>"\ninner ::= item inner | item\nitem ::= root | [^<]+',
        'root ::= (line | "{" root "}")+\nline ::= [^{}\\n]* "\\n"?',
        'root ::= [^() ]+ | "(" (ws root ws)* ")"\nws ::= " "*',
        'root ::= [a-z] [^() ]* | "(" root (" "? root)* ")"',
    ],
    ids=["quoted", "markup", "right recursion", "lines", "lists", "separated lists"],
)
def test_free_text_stays_one_terminal(grammar):
    """Masks are many times faster inside a terminal, and most of these would be ambiguous without one."""
    lark = answer_grammar(StructuredOutputsParams(grammar=grammar))["lark_grammar"]
    assert {line.partition("_")[0] for line in lark.splitlines() if r"\x{10ffff}" in line} == {"TERMINAL"}


@pytest.mark.parametrize(
    "rules",
    [
        'root ::= ([^{]+ | group)*\ngroup ::= "{" group* "}" " "?',
        'root ::= line+ group\nline ::= [^\\n]+ "\\n"?\ngroup ::= "{" group* "}"',
        'root ::= item+\nitem ::= word (" " word)* " "? | "*" item+ "*"\nword ::= [a-z]+',
    ],
    ids=["text or groups", "lines", "emphasis"],
)
def test_free_text_that_is_split_opens_no_more_items_as_it_grows(rules):
    grammar = json.dumps({"grammars": [answer_grammar(StructuredOutputsParams(grammar=rules))]})
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(max_items_in_row=100))
    assert matcher.consume_tokens(list(b"some plain words " * 30)) and not matcher.is_error()


@pytest.mark.parametrize(
    ("grammar", "sentence", "other"),
    [
        (r'root ::= "\u00e9\x41\[\U0001F600" [\u00e0-\u00ff]', "éA[😀ü", "éA[😀u"),
        (r"root ::= [a&&b~~/[-]+ [+-] [\]\-]", "a&~/[-+]", "c+]"),
        ('root ::= "a" [ab]* [ab]{2,}* | "c" root "c"', "caac", "cacc"),
        (r'root ::= "\x00\x7f\u2028/"', "\x00\x7f\u2028/", "/"),
        ("root ::= . .", "\né", "a"),
        ('root ::= "#" a-b a_b aB # a comment\r\na-b ::= "1"\r\na_b ::= "2"\r\naB ::= "3"{,2}', "#1233", "#12333"),
        ('\ufeff# start: here\nroot ::= start\nstart ::= "x" |', "", "y"),
        ('root ::= "<" text ">" root?\ntext ::= ([a-z] text)?', "<" + "a" * 400 + "><>", "<a"),
        ('?start: "x" item  // root ::= "y"\n  // or else\n  | "#"\n!item.2: /[0-9#]/ -> digit', "x#", "y"),
        ('start: text "!"\ntext[lazy]: /.*?;/', "a;!", "a;b;!"),
        ('start: /".*?"/ "," NOTE\nNOTE: /<(?:.|\\n)+?end>/i', '"a",<\nEND>', '"a"b",<aend>'),
        ('%import common.INT\n%ignore " "\n?start: INT ("//" INT)*', "1 // 2", "1 /"),
    ],
    ids=lambda value: value[:20],
)
def test_each_dialects_spellings(llm, grammar, sentence, other):
    test = admitted_by(llm, grammar=grammar)
    assert test(sentence) and not test(other)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('other ::= "a"', "does not define the rule 'root'"),
        ("root ::= other", "does not define the rule 'other'"),
        ('root ::= "a"\nother ::= ("b"', "line 2 of the grammar: a closing bracket"),
        ('root ::= "\\q"', "not GBNF"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "upper bound"),
        ("root ::= " + "(" * 999 + ")" * 999, "nest deeper"),
        ('start: "<" /.*?/ ">"', "lazy repeat"),
        ("start: /.*a.*?b/", "lazy repeat"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_grammar_is_refused_with_the_cause(llm, grammar, cause):
    with pytest.raises(ValueError, match=cause):
        admitted_by(llm, grammar=grammar)


@pytest.mark.parametrize("terminal", ["/c+/", "/(?:[c]){1,}/", r"/[^\x00-bd-\x{10ffff}]+/", "RUN"])
def test_a_lark_terminal_that_never_ends_hangs_nothing(llm, terminal):
    grammar = f'start: /[ab]/ {terminal} "c"' + '\nRUN: "c"+' * (terminal == "RUN")
    (output,) = llm.generate("a", SamplingParams(structured_outputs={"grammar": grammar}, max_tokens=4))[0].outputs
    assert (output.text[1:], output.finish_reason) == ("ccc", "length")


def test_a_usual_lark_grammar_keeps_its_forced_tokens():
    grammar = 'start: item ("," item)*\nitem: "a+b=" NUMBER | /\\w+\\*[^"\\x00-\\x1f]*/\nNUMBER: /[0-9]+/'
    assert answer_grammar(StructuredOutputsParams(grammar=grammar)) == {"lark_grammar": grammar}


def test_the_longest_chain_of_gbnf_rules_overflows_no_stack(llm):
    rules = [f'r{index} ::= "a" r{index + 1} | "b"' for index in range(MAX_PARTS - 2)]
    assert admitted_by(llm, grammar="\n".join(["root ::= r0", *rules, f'r{len(rules)} ::= "c"']))("aab")


def test_thousands_of_choices(llm):
    labels = ["", "\x00\x7f", *(f"label {number * 37}" for number in range(5000))]
    test = admitted_by(llm, choice=labels)
    assert all(map(test, labels[::500])) and test("\x00\x7f") and test("label 37") and not test("label 38")
