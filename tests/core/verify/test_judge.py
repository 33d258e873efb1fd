import pytest
import torch

from crosspath.verify.judge import Expected, Tolerance, judge, overall

TRUTH = torch.randn(50_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def verdict(got, eager, truth, dtype="float32", override=None, **more):
    expected = Expected({"output": eager}, {"output": truth}, **more)
    return overall(judge({"output": got}, expected, Tolerance(dtype, override), 1))


def with_value(tensor, value, index=7):
    changed = tensor.clone()
    changed[index] = value
    return changed


def test_rounding_passes_and_a_small_bias_does_not():
    eager = TRUTH.float()
    assert verdict(eager * (1 + 3e-7), eager, TRUTH)[0] == "ok"
    assert "RMS error 1.0e-04" in verdict(eager * 1.0001, eager, TRUTH)[1]
    assert verdict(eager * 1.0001, eager, TRUTH, override=1e-3)[0] == "ok"


def test_one_bad_value_among_many_is_caught_by_the_maximum():
    eager = TRUTH.float()
    assert "maximum error" in verdict(with_value(eager, eager[7] + 1e-3), eager, TRUTH)[1]


def test_a_half_precision_path_is_held_to_the_truth_and_not_to_eager():
    noisy_eager = (TRUTH * 1.03).bfloat16()
    assert verdict(TRUTH.bfloat16(), noisy_eager, TRUTH, "bfloat16")[0] == "ok"
    assert verdict(noisy_eager, TRUTH.bfloat16(), TRUTH, "bfloat16")[0] == "wrong"


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_must_be_where_eager_or_the_truth_has_them(special):
    plain, marked = TRUTH.float(), with_value(TRUTH.float(), special)
    assert verdict(marked, plain, TRUTH)[0] == "wrong"
    assert verdict(plain, marked, marked.double())[0] == "wrong"
    assert verdict(marked, marked, marked.double())[0] == verdict(plain, marked, TRUTH)[0] == "ok"
    assert "where the reference is finite" in verdict(marked, marked, TRUTH)[1]
    assert verdict(marked * 1.01, marked, marked.double())[0] == "wrong"


@pytest.mark.parametrize(
    "fills", [(-1e9, -1e9), (torch.finfo().min, torch.finfo(torch.float64).min)]
)
def test_a_mask_fill_does_not_hide_errors_in_the_other_values(fills):
    eager, truth = with_value(TRUTH.float(), fills[0]), with_value(TRUTH, fills[1])
    assert verdict(eager, eager, truth)[0] == "ok"
    assert verdict(with_value(eager, 5.0, index=0), eager, truth)[0] == "wrong"
    assert verdict(with_value(eager, 0.0), eager, truth)[0] == "wrong"


def test_integers_match_exactly_unless_a_near_tie_flipped():
    big = torch.arange(10) + 2**53
    flipped, ties = with_value(big, big[7] + 1), {"output": torch.arange(10) == 7}
    assert verdict(flipped, big, big) == ("wrong", "output: 1 of 10 values differ")
    assert verdict(flipped, big, flipped)[0] == "ok"
    assert verdict(flipped, big, big, near_ties=ties)[0] == "unverified"
    assert verdict(with_value(big, 0, index=2), big, big, near_ties=ties)[0] == "wrong"


def test_an_eager_that_is_far_from_the_truth_excuses_nothing():
    eager = -TRUTH.float()
    assert verdict(eager, eager, TRUTH)[0] == "ok"
    assert verdict(torch.zeros_like(eager), eager, TRUTH)[0] == "unverified"


@pytest.mark.parametrize("got", [TRUTH, TRUTH.float()[None], None])
def test_another_dtype_or_shape_is_wrong(got):
    assert "where eager gives float32[50000]" in verdict(got, TRUTH.float(), TRUTH)[1]


def test_nothing_to_compare_is_not_ok():
    assert overall(judge({}, Expected({}, {}), Tolerance("float32"), 1))[0] == "unverified"
    assert verdict(None, None, None)[0] == "unverified"


def test_a_random_output_is_still_held_to_its_form_and_to_being_finite():
    eager, random = TRUTH.float(), {"random": {"output"}}
    assert verdict(eager.flip(0), eager, TRUTH, **random)[0] == "unverified"
    for broken in (eager[:5], eager.double(), eager * torch.nan):
        assert verdict(broken, eager, TRUTH, **random)[0] == "wrong"
    assert verdict(eager[:5], eager, TRUTH, **random, random_shapes={"output"})[0] == "unverified"


def test_a_value_is_wrong_where_eager_raises():
    assert "where eager raises IndexError" in verdict(TRUTH, None, None, raises="IndexError")[1]


def test_only_a_small_error_with_no_pattern_is_like_rounding():
    def like_rounding(got):
        expected = Expected({"output": TRUTH.half()}, {"output": TRUTH})
        (check,) = judge({"output": got.half()}, expected, Tolerance("float16"), 1)
        assert check.status == "wrong"
        return check.like_rounding

    noise = TRUTH.roll(1)
    assert like_rounding(TRUTH + 0.004 * noise)
    assert not any(map(like_rounding, (TRUTH * 1.004, TRUTH + 0.004, TRUTH + 0.1 * noise)))


def test_a_cause_is_given_only_if_it_reproduces_the_result():
    eager, causes = TRUTH.float(), {"explanations": {"it is negated": {"output": -TRUTH.float()}}}
    assert verdict(-eager, eager, TRUTH, **causes)[1].endswith("; it is negated")
    assert "negated" not in verdict(2 * eager, eager, TRUTH, **causes)[1]


def test_an_even_error_in_half_precision_is_not_put_down_to_a_near_tie():
    torch.manual_seed(0)
    truth, one_flip = torch.randn(1000), torch.eye(1000)[0]
    ties = {"near_ties": {"y": torch.ones(1000, dtype=torch.bool)}, "jumps": {"y": 1.0}}
    expected = Expected({"y": truth}, {"y": truth}, flips_at="net.py:7", **ties)
    even, flipped = (
        judge({"y": truth + error}, expected, Tolerance("float16"), 1)[0]
        for error in (3e-3 * torch.randn(1000), one_flip)
    )
    assert (even.status, even.like_rounding) == ("wrong", True)
    assert flipped.status == "unverified" and flipped.reason.endswith("as at net.py:7")
