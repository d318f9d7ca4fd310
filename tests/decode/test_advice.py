from headrace.decode.advice import sample_warnings
from tests.decode.avro.generate import encode, record
from tests.decode.support import decoder_for, messages, save
from tests.needs import public_data


def warnings(sample, **config):
    return sample_warnings(decoder_for(sample, **config), sample)


def test_float32_damages_ztfs_dates_until_they_are_kept_exact():
    alerts = messages(*(path.read_bytes() for path in sorted(public_data("ztf-alerts").glob("ZTF*.avro"))))
    assert any("{candidate.jd: {dtype: float64}}" in each for each in warnings(alerts, framing="container"))
    assert warnings(alerts, framing="container", features={"doubles": "float64"}) == []


def test_ordinary_doubles_draw_no_warning(tmp_path):
    sample = messages(*(encode("double", n / 7) for n in range(100)))
    assert warnings(sample, framing="none", schema=save(tmp_path, "double")) == []


def test_names_that_keras_cannot_export(tmp_path):
    schema = save(tmp_path, record(_id="int", a_b="int", a=record("A", b="int")))
    first, second = warnings(messages(bytes(3)), framing="none", schema=schema)
    assert "_id cannot be exported" in first
    assert "both a_b and a.b" in second
