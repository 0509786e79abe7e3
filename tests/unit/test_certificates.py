from drainer.controllers.certificates import advance, expiry

HOST, YEAR, NOW = "drainer.drainer.svc", 365 * 86400, 1_800_000_000


def test_the_serving_certificate_is_always_in_a_bundle_that_has_had_time_to_spread():
    data, published, served = advance({}, HOST, YEAR, NOW, 0), NOW, set()
    for now in range(NOW, NOW + 3 * YEAR, 10 * 86400):
        after = advance(data, HOST, YEAR, now, now - published)
        assert expiry(after["tls.crt"], after["tls.key"], HOST) > now
        assert after["tls.crt"] in data["ca.crt"]
        assert data["tls.crt"] in after["ca.crt"]
        if after["ca.crt"] != data["ca.crt"]:
            assert advance(after, HOST, YEAR, now + 30, 30) == after
            published = now
        served.add((data := after)["tls.crt"])
    assert len(served) == 5


def test_a_useless_secret_is_replaced_at_once():
    good, other = advance({}, HOST, YEAR, NOW, 0), advance({}, "other.svc", YEAR, NOW, 0)
    expired = advance({}, HOST, YEAR, NOW - 2 * YEAR, 0)
    for bad in (other, expired, good | {"tls.key": other["tls.key"]}, good | {"tls.crt": b"junk"}):
        mended = advance(bad, HOST, YEAR, NOW, 0)
        assert expiry(mended["tls.crt"], mended["tls.key"], HOST) == NOW + YEAR
    assert advance(good | {"ca.crt": b"junk"}, HOST, YEAR, NOW, 0) == good
