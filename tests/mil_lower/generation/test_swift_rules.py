"""The Swift that chooses tokens, compiled and run beside Python's."""

import json
import shutil
import subprocess
from importlib import resources

import numpy as np
import pytest

from mil_lower.converters.checkpoint.generation import read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.generation.sampling import Sampler, Sampling
from mil_lower.generation.text import StopStrings, Tokenizer
from mil_lower.swift_package.facts import Fact, facts_source, sampling_fact
from mil_lower.workflow.interpreter import likeliest
from mil_lower.workflow.rules import Limits
from tests.mil_lower.generation.rule_cases import END, STOP_STRINGS, STOP_TEXT, VOCABULARY, letters, random_settings

# The mark keeps the compiler's time out of the quick suite.
pytestmark = [pytest.mark.torch, pytest.mark.skipif(not shutil.which("swiftc"), reason="needs a Swift compiler")]

CONTEXT = 12
MAIN = """
import Foundation

let table = try JSONDecoder().decode([[Float]].self, from: FileHandle.standardInput.readDataToEndOfFile())
for (seed, (rules, source, var sampling)) in Facts.cases.enumerated() {
    sampling.seed = UInt64(seed)
    var (sampler, ids) = (Sampler(sampling), source)
    let most = rules.mostNewTokens(promptLength: ids.count) ?? Int.max
    let limits = Limits(after: ids, maxTokens: most, source: source, rules: rules, alsoEnding: [])
    while ids.count < limits.mostTokens {
        ids.append(sampler.sample(limits.apply(to: table[ids.count], after: ids), after: ids))
    }
    print(ids)
}
for string in Facts.strings {
    let ends = 2..<Facts.texts.count
    print(ends.map { completesStopString([string], ids: Array(0..<$0)) { Facts.texts[$0.count] } })
}
"""


def test_swift_writes_the_tokens_that_python_writes(tmp_path):
    rng = np.random.default_rng(0)
    table, cases, want = rng.normal(0, 2, (CONTEXT + 1, VOCABULARY)).astype(np.float32), [], []
    for seed in range(150):
        settings, source = random_settings(rng), rng.integers(END, size=rng.choice([1, 6])).tolist()
        rules, ids = read_rules(Settings(settings, ""), [END], VOCABULARY), list(source)
        choose = Sampler(Sampling.of(settings, seed)) if settings["do_sample"] else likeliest
        limits = Limits.of(rules, [END], len(ids), CONTEXT, rules.most_new_tokens(len(ids)), source)
        while len(ids) < limits.most_tokens:
            ids.append(choose(limits.apply(table[len(ids)], ids), ids))
        cases.append((rules, source, sampling_fact(settings).value))
        want.append(ids)
    tokenizer = Tokenizer({"tokenizer.json": letters().to_str().encode()})
    ids = tokenizer.encode(STOP_TEXT)
    want += [list(map(StopStrings([string], tokenizer, ids[:1]), ids[1:])) for string in STOP_STRINGS]

    facts = [
        *(Fact("context", "Int", CONTEXT), Fact("endTokens", "[Int]", [END]), Fact("rules", "TokenRules", rules)),
        *(sampling_fact({}), Fact("cases", "[(TokenRules, [Int], Sampling)]", cases)),
        Fact("strings", "[String]", STOP_STRINGS),
        Fact("texts", "[String]", [tokenizer.decode(ids[:end], False) for end in range(len(ids) + 1)]),
    ]
    (tmp_path / "Facts.swift").write_text(facts_source(facts), encoding="utf-8")
    (tmp_path / "main.swift").write_text(MAIN)
    shipped = [resources.files("mil_lower.swift_package") / "data" / f"{name}.swift" for name in ("Limits", "Sampling")]
    build = ["swiftc", "-warnings-as-errors", *shipped, "Facts.swift", "main.swift", "-o", "rules"]
    subprocess.run(build, cwd=tmp_path, check=True)
    ran = subprocess.run(
        tmp_path / "rules", input=json.dumps(table.tolist()), text=True, capture_output=True, check=True
    )
    assert list(map(json.loads, ran.stdout.splitlines())) == want
