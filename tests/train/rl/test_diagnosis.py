from nibble.train.rl.diagnosis import Detector


def test_a_run_that_wavers_between_two_kinds_of_uniformity_hears_of_each_once():
    detector = Detector()
    said = [detector.observe(state) for state in ["one-score"] * 5 + ["identical", "one-score"] * 3]
    assert [step for step, text in enumerate(said, 1) if text] == [5, 6]
    assert "frozen on one score" in said[4] and "identical" in said[5]
