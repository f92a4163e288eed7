from promises.surface import pinned, surface


def test_no_promised_name_argument_or_flag_is_gone():
    assert not pinned() - surface()


def test_all_that_is_public_is_pinned():
    assert not surface() - pinned(), "run `make docs`"
