import re

import pytest
import train_digits

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on XLA")


@pytest.mark.slow
def test_end_to_end(capsys):
    train_digits.main(["--bits", "2", "--seeds", "1", "--steps", "100"])
    summary = capsys.readouterr().out.splitlines()[-1]
    original, rounded, trained = map(float, re.findall(r"(\d+\.\d)%", summary))
    assert original > 85
    assert rounded < min(original, trained)
    assert "Training recovers" in summary


def test_no_share_is_given_of_a_loss_that_is_noise():
    assert "less than a point" in train_digits.verdict([train_digits.Result(4, 0, 0.98, 0.98, 1)])
    assert "75%" in train_digits.verdict([train_digits.Result(2, 0, 0.9, 0.5, 0.8)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--bits", "1"], "invalid choice"), (["--steps", "0"], "--steps must be at least 1")],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        train_digits.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.models
def test_training_recovers_half_of_what_two_bits_lose():
    results = train_digits.compare(train_digits.parse_arguments(["--bits", "2"]))
    assert len(results) == 3
    original, rounded, trained = train_digits.means(results)
    assert original > 0.95
    assert trained - rounded >= (original - rounded) / 2 > 0.005
