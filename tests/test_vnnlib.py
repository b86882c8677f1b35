import gzip
import operator
import pickle
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from properties import BAD, SQUARE, declarations, meaning

from vere_spec.errors import InputError
from vere_spec.spec.sampling import round_inside
from vere_spec.spec.vnnlib import read_condition, read_domain, read_property

NETWORK = "(vnnlib-version <2.0>) (declare-network net (declare-input x float32 [1,2]) (declare-output y float32 []))"
ONES = np.ones(2)


@pytest.mark.parametrize(
    "bound",
    [
        *(f"(>= X_0 {number})" for number in ["-0.5", "(- 0.5)", "( - .5 )", "-5e-1", "-50.E-002", "(/ -1 2)", "-1/2"]),
        "(<= (- 0.5) X_0)",
        "(<= (* -2 X_0) +1)",
        "(<= (- X_0) (- 1 0.25 0.25))",
        "(not (< X_0 -0.5))",
        "(=> (< X_0 -0.5) false)",
        "(! (>= |X_0| low) :named a)",
        "(>= (+ X_0 X_1 ; a comment (\n 0.5) X_1)",
    ],
)
def test_spellings_of_one_bound(read, bound):
    prop = read(f'(set-info :source "a ( b") (define-fun low () Real -0.5) {SQUARE} (assert {bound}) {BAD} (check-sat)')
    [region] = prop.regions
    assert region.lower.tolist() == [-0.5, -1] and region.upper.tolist() == [1, 1] and not len(region.limits)


def test_files_as_editors_save_them(tmp_path, read):
    text = f"\ufeff; é\r\n{declarations(2)}\r{SQUARE} ; old Mac\r{BAD}".replace(" ", "\t")
    (tmp_path / "saved.vnnlib.gz").write_bytes(gzip.compress(text.encode()))
    prop = read_property(tmp_path / "saved.vnnlib")
    assert prop.name == "saved" and meaning(prop) == meaning(read(SQUARE + BAD))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{SQUARE}\n  (assert (>= Y_0 0)", r"p.vnnlib:3:3: this \( is never closed"),
        (f"{SQUARE}\n{BAD})", r":3:20: this \) closes nothing"),
        (f"{SQUARE}\n(assert (>= Y_2 0))", ":3:13: 'Y_2' is not declared"),
        (f"{SQUARE}\n(assert (>= X_0 0,5))", ":3:17: '0,5' is not a number"),
        (f"{SQUARE}(assert (>= Y_0 nan))", "not declared"),
        (f"{SQUARE}(assert (>= Y_0 1e400))", "range of float64"),
        (f"{SQUARE}(assert (>= (* 1e-400 Y_0) 0))", "range of float64"),
        (f"{SQUARE}(assert (>= Y_0 1e999999999))", "not a number"),
        (f"{SQUARE}(assert (>= (/ Y_0 Y_1) 0))", "non-linear"),
        (f"{SQUARE}(assert (>= Y_0 (/ 1 0)))", "division by zero"),
        (f"{SQUARE}(assert (>= (abs Y_0) 0))", "'abs' is not supported"),
        (f"{SQUARE}(assert (Y_0 >= 0))", "operator first"),
        (f"{SQUARE}(assert (>= Y_0 0) (>= Y_1 0))", "one formula"),
        (f"{SQUARE}(push 1){BAD}", "'push' is not supported"),
        (f"{SQUARE}(check-sat){BAD}", "after check-sat"),
        (f"{SQUARE}{BAD}(>= Y_1 0)", "expected a VNN-LIB command"),
        (f"{SQUARE}{BAD}(assert false)", "test nothing"),
        (SQUARE, "no output condition"),
        (f"(assert (<= 0 X_0 1))(assert (<= X_1 1)){BAD}", "X_1 has no lower bound"),
        (f"(assert (<= 0 (+ X_0 X_1) 1)){BAD}", "X_0 has no lower bound"),
        (f"{SQUARE}{BAD}(assert (> X_1 1))", "empty: X_1 must be above 1.0 and at most 1.0"),
        (f"{SQUARE}{BAD}(assert (>= X_1 1.00000000000000000001))", "empty: X_1"),
        (f"{SQUARE}{BAD}(assert (or (<= X_0 0) (and (>= X_1 0.5) (<= X_1 0))))", "box is empty: X_1"),
        (f"{SQUARE}{BAD}(assert (or (<= X_0 -2) (>= X_0 2)))", "region is empty: X_0"),
        (f"{SQUARE}{BAD}(assert (> (+ X_0 X_1) 2))", "region is empty.*X_0, X_1"),
        (f"{SQUARE}{BAD}(assert (< X_0 X_1))(assert (<= (* 3 X_1) (* 3 X_0)))", "region is empty"),
        (f"{SQUARE}{BAD}(assert (<= (+ X_0 1e-3) X_1))(assert (<= X_1 X_0))", "region is empty"),
        (f"{SQUARE}{BAD}(assert (<= (+ X_0 1e-12) X_1))(assert (<= X_1 X_0))", "region is empty"),
        (f"(declare-const X_3 Real){SQUARE}{BAD}", "X_2 is not declared"),
        ("(declare-const X_2 Int)", "only Real"),
        ("(declare-const X_99999999 Real)", "limit"),
        (f"{SQUARE}(assert {'(not ' * 200}(>= Y_0 0){')' * 201}", "limit of 100"),
        ("(" * 60_000, "limit"),
        (SQUARE + BAD + "(assert (or (<= X_0 0) (<= X_1 0)))" * 40, "limit"),
        (
            "(define-const a0 Real 1e-3)" + "".join(f"(define-const a{i + 1} Real (* a{i} a{i}))" for i in range(60)),
            "limit",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_errors_name_their_cause(read, body, message):
    with pytest.raises(InputError, match=message):
        read(body)


def test_version_2_means_the_same(read):
    prop = read(
        "(vnnlib-version <2.0>) (declare-network n (declare-input in float32 [2, 3]) (declare-output out float32 [2]))"
        + "".join(f"(assert (== in[{i // 3}, {i % 3}] {i}.0))" for i in range(6))
        + "(assert (!= out[1] 0.0))",
        inputs=0,
    )
    old = read("".join(f"(assert (= X_{i} {i}))" for i in range(6)) + "(assert (or (< Y_1 0) (> Y_1 0)))", inputs=6)
    assert meaning(prop) == meaning(old) and old.element_type is None
    [network] = prop.declared.networks
    assert (prop.element_type, network.name, network.inputs[0].shape) == ("float32", "n", (2, 3))
    assert prop.is_witness(np.arange(6.0), ONES) and not prop.is_witness(np.arange(6.0), 0 * ONES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NETWORK + "(assert (>= y 0.0)) (assert (<= 0 x[0,0] 1))", r"x\[0,1\] has no lower bound"),
        (NETWORK + "(assert (>= x[0,2] 0.0))", "no element"),
        (NETWORK + "(assert (>= x[1] 0.0))", "no element"),
        (NETWORK + NETWORK, "already declared"),
        (NETWORK[:-1] + "(declare-hidden h float32 [3]))", "declare-hidden"),
        (NETWORK[:-1] + "(declare-input x float32 [3]))", "declared twice"),
        (NETWORK + "(declare-network m (equal-to k))", "declared before"),
        (NETWORK.replace("float32", "bfloat16"), "bfloat16"),
        (NETWORK.replace("float32", "int8") + "(assert (>= (+ x[0,0] x[0,1]) 0))", "only for int64"),
        (NETWORK.replace("2.0", "3.0"), "3.0"),
        ("", "declares no input"),
    ],
)
def test_version_2_refuses_by_name(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, inputs=0)


def test_branches_share_regions_and_conditions(read):
    prop = read(
        SQUARE + "(assert (or (and (<= X_0 0) (>= Y_0 1)) (and (<= X_0 0.0) (>= Y_1 1)) (>= X_0 5) (>= X_1 0.5)"
        "(and (>= X_0 0) (or (>= Y_1 1) (>= Y_0 1)))))"
    )
    left, always, right = pickle.loads(pickle.dumps(prop)).regions
    assert left.condition is right.condition and len(left.condition.clauses) == 2
    assert always.condition.margin(ONES[None], -ONES[None]) == 0
    [notice] = prop.notices
    assert "X_0 must be at least 5.0 and at most 1.0" in notice


def test_an_open_box_is_not_merged_with_a_closed_one(read):
    prop = read(f"{SQUARE}(assert (or (and (< X_0 0.5) (>= Y_0 0)) (and (<= X_0 0.5) (>= Y_1 0))))")
    assert [round_inside(region, ONES[None], np.float32)[0, 0] < 0.5 for region in prop.regions] == [True, False]


def test_long_chains_and_many_ors_are_answered(read):
    total = "(+ Y_0 " * 3000 + "0" + ")" * 3000
    assert read(f"{SQUARE}(assert (<= {total} 1))").regions[0].condition.on_outputs.tolist() == [[3000, 0]]
    prop = read(SQUARE + "".join(f"(assert (or (>= Y_0 {i}) (>= Y_1 {i})))" for i in range(40)))
    assert prop.margin(np.zeros((2, 2)), np.array([[0, 39.0], [38, 38]])).tolist() == [0, 1]


def test_the_deepest_formula_pickles(read):
    formula = "(and (>= X_0 0) (or (>= Y_0 1) " * 49 + "(>= Y_1 1)" + "))" * 49
    assert pickle.loads(pickle.dumps(read(f"{SQUARE}(assert {formula})"))).is_witness(ONES, np.array([0, 1]))


def test_domains_and_conditions_need_only_their_half(read):
    text = f"(declare-const X_0 Real) (declare-const X_1 Real) {SQUARE} (assert (not (>= Y_7 0)))"
    [region] = read(text, inputs=0, reader=read_domain)
    assert region.upper.tolist() == [1, 1]
    condition = read("(assert (<= X_0 1)) (assert (<= Y_0 (+ Y_1 2)))", reader=read_condition)
    assert condition.on_outputs.tolist() == [[1, -1]] and condition.offset.tolist() == [-2]
    with pytest.raises(InputError, match="different output conditions"):
        read("(assert (or (and (<= X_0 1) (<= Y_0 1)) (and (>= X_0 1) (<= Y_1 1))))", reader=read_condition)


@pytest.mark.parametrize(
    ("constraints", "lower", "upper"),
    [
        ("(>= X_0 0) (>= X_1 0) (<= (+ (* 3 X_0) X_1) 1)", [0, 0], [Fraction(1, 3), 1]),
        ("(<= -0.1 (+ X_0 X_1) 0.1) (<= -0.1 (- X_0 X_1) 0.1)", [Fraction(-1, 10)] * 2, [Fraction(1, 10)] * 2),
        (
            "(<= 0 (+ X_0 (* 0.123456789 X_1)) 1) (<= 0 (- X_1 X_0) 1)",
            [Fraction(-123456789, 1123456789), 0],
            [Fraction(10**9, 1123456789), Fraction(2 * 10**9, 1123456789)],
        ),
    ],
)
def test_derived_bounds_are_tight_and_outward(read, constraints, lower, upper):
    [region] = read(f"(assert (and {constraints})){BAD}").regions
    assert all(0 <= exact - Fraction(found) < 1e-12 for exact, found in zip(lower, region.lower, strict=True))
    assert all(0 <= Fraction(found) - exact < 1e-12 for exact, found in zip(upper, region.upper, strict=True))


# Random formulas over small whole numbers, each with its text and a plain Python function for its truth.
NAMES = ["X_0", "X_1", "Y_0", "Y_1"]
RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "=": operator.eq}
variables, numbers = st.integers(0, 3), st.integers(-1, 1)
terms = st.one_of(
    variables.map(lambda i: (NAMES[i], lambda v: v[i])),
    numbers.map(lambda n: (f"{n}.0", lambda v: n)),
    st.builds(
        lambda i, j, n: (f"(- {NAMES[i]} (* {n} {NAMES[j]}))", lambda v: v[i] - n * v[j]), variables, variables, numbers
    ),
)


def comparison(relation, left, right):
    return f"({relation} {left[0]} {right[0]})", lambda v: RELATIONS[relation](left[1](v), right[1](v))


def connective(head, parts):
    truth = {"and": all, "or": any, "not": lambda t: not t[0], "=>": lambda t: not all(t[:-1]) or t[-1]}[head]
    parts = parts[:1] if head == "not" else parts
    return f"({head} {' '.join(text for text, _ in parts)})", lambda v: truth([holds(v) for _, holds in parts])


formulas = st.recursive(
    st.builds(comparison, st.sampled_from(list(RELATIONS)), terms, terms),
    lambda inner: st.builds(
        connective, st.sampled_from(["and", "or", "not", "=>"]), st.lists(inner, min_size=2, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(formulas)
def test_random_formulas_keep_their_meaning(read, formula):
    text, holds = formula
    grid = np.array(list(product([-1, 0, 0.5, 1], repeat=4)))
    # No atom changes sign near these points, so there a closed atom is as good as a strict one.
    generic = np.random.default_rng(0).uniform(-1, 1, (200, 4))
    try:
        prop = read(f"{SQUARE}(assert {text})(assert (<= Y_0 5))")
    except InputError as error:
        assert "box is empty" in str(error) or not any(map(holds, [*grid, *generic]))
        return
    truth = np.array([holds(point) for point in grid])
    assert [prop.is_witness(point[:2], point[2:]) for point in grid] == truth.tolist()
    assert (prop.margin(grid[:, :2], grid[:, 2:])[truth] <= 0).all()
    assert (prop.margin(generic[:, :2], generic[:, 2:]) <= 0).tolist() == [holds(point) for point in generic]


def test_mangled_files_are_read_or_refused(read):
    rng = np.random.default_rng(0)
    texts = [
        f"{declarations(2)} {SQUARE} (assert (or (and (< (+ X_0 X_1) (/ 1 3)) (>= Y_0 (- 1))) (not (= Y_1 X_0))))",
        f"{NETWORK} (assert (and (<= 0 x[0,0] 1) (>= x[0,1] 0.0) (<= x[0,1] 1.0))) (assert (!= (* 2.0 y) 1.0))",
    ]
    pieces = [*'()[]|";,-.e0 \n٣', "", "1e308", "1e-330", "()", "(and)", "X_1", "(<= X_0 1)", "(assert (<= X_0 1))"]
    refused = 0
    for text in texts * 750:
        start = rng.integers(len(text))
        try:
            read(text[:start] + rng.choice(pieces) + text[start + rng.integers(4) :], inputs=0)
        except InputError as error:
            refused += "p.vnnlib" in str(error)
    assert 750 < refused < 1500
