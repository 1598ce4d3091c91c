"""Our handling of ClassAd text, against HTCondor's own parser and evaluator."""

import classad2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from provisioner import expressions
from provisioner.pool import ads, matching
from provisioner.pool.classes import LARGEST_CLASS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

NAMES = ("a", "Bb", "c_1", "d e", "it's", "x\\y")
SPELLINGS = ("a", "BB", "c_1", "'a'", "'d e'", r"'it\'s'", r"'x\\y'")
AWKWARD = ('"', "\\", "'", "; ", " = ", "&&", "||", "(", ")", "[", "]", "//", "/*", "*/", "\n", "?", "a", "é")
strings = st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join)
gaps = st.sampled_from(["", " ", " ", "\n", " /* ) && ' */ ", ' // " ||\n'])
OPERATORS = ("&&", "&&", "&&", "||", "==", "!=", "=?=", "=!=", " is ", " isnt ", "<=", "+", "?:")
leaves = st.one_of(
    st.sampled_from(["true", "FALSE", "undefined", "error", "0", "1", "2.5", "1e3", ".5"]),
    st.builds(str.__add__, st.sampled_from(["", "", "MY.", "my . "]), st.sampled_from(SPELLINGS)),
    strings.map(expressions.literal),
)


def compound(inner):
    return st.one_of(
        st.tuples(inner, gaps, st.sampled_from(OPERATORS), gaps, inner).map("".join),
        st.builds("({}{})".format, inner, gaps),
        st.builds("!{}".format, inner),
        st.builds("{} ? {} : {}".format, inner, inner, inner),
        st.builds("ifThenElse{}({}, {}, {})".format, gaps, inner, inner, inner),
        st.builds("{{{}, {}}}[1]".format, inner, inner),
    )


texts = st.tuples(gaps, st.recursive(leaves, compound, max_leaves=6), gaps).map("".join)
jobs = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([True, True, False, 0, 1, 2.5, "a"]))


def value(text, my, target=None):
    return repr(classad2.ExprTree(text).eval(classad2.ClassAd(my), classad2.ClassAd(target or {})))


def is_true(text, job):
    return value(f"(({text}\n) && true) =?= true", job) == "True"


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")) | strings)
def test_a_string_stays_a_string(text):
    assert classad2.ExprTree(expressions.literal(text)).eval() == text


@seeded
@given(texts, jobs)
@example(r"'it\'s' && 'x\\y'", {"it's": True, "x\\y": True})
def test_rewritten_expressions_mean_the_same(text, job):
    meant = value(text, job)
    assert "\n" not in expressions.one_line(text)
    assert value(expressions.one_line(text), job) == meant
    assert value(expressions.about_target(text), dict.fromkeys(NAMES, "the slot's"), job) == meant
    read = {name.lower() for _, name in expressions.references(text)}
    assert value(text, {name: each for name, each in job.items() if name.lower() in read}) == meant


@seeded
@given(texts, jobs)
@example("a /* x */ && (Bb) // y\n", {})
@example("!(a && Bb)", {"a": False})
def test_an_expression_is_true_just_when_all_its_clauses_are(text, job):
    assert all(is_true(clause, job) for clause in expressions.clauses(text)) == is_true(text, job)
    assert is_true(expressions.all_of(text, "true", text), job) == is_true(text, job)


@seeded
@given(st.dictionaries(st.sampled_from([*NAMES, "true", "é", "a; b = 1", "Parent"]), texts, max_size=4))
@example({"a": '"x; JobCount = 9"'})
@example({"a": "MY.'d e'"})
@example({"a": "[b = 1; c = 2]", "true": "1"})
def test_an_ad_survives_being_cut_into_lines(attributes):
    ad = classad2.ClassAd({name: classad2.ExprTree(text) for name, text in attributes.items()})
    lines = ads.lines(ad)
    assert lines == {name.lower(): repr(ad.lookup(name)) for name in attributes}
    sound = {name: ads.parsable(text) for name, text in lines.items()}
    assert ads.lines(classad2.ClassAd(ads.ad_text(sound))).keys() == lines.keys()


@seeded
@given(st.lists(st.sampled_from([*AWKWARD, "MY", ".", "eval", "{", "}", "\0", " "])).map("".join))
def test_text_that_is_no_expression_raises_nothing(text):
    assert expressions.clauses(text)
    assert "\n" not in expressions.all_of(text)
    assert len(expressions.references(expressions.about_target(text))) <= len(text)


def test_the_largest_expressions_are_read():
    """A method that took the square of their length, or recursed, would not get through these."""
    many = LARGEST_CLASS // 5
    assert expressions.clauses("(" * many + "a" + ")" * many) == ["a"]
    assert len(expressions.clauses("(" * (many // 2) + "a" + " && b)" * (many // 2))) == many // 2 + 1
    assert len(expressions.references(expressions.about_target("a && " * many + "a"))) == many + 1


def test_a_string_that_is_not_utf_8_is_read():
    assert ads.string(classad2.ClassAd(r'[Owner = "caf\351"]'), "Owner") == r"caf\351"
    job = matching.JobAd(r'[Note = "caf\351"; RequestMemory = Note]')
    assert job.passes("Note") == "Note"
    assert job.slot_references("Note == Other") == {"other": "Other"}
    with pytest.raises(matching.Unsizable):
        job.request(1, None)
