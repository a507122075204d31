"""A program written for a release's routes works with today's daemon."""

from tests.compat import routes
from tests.compat.comparison import assert_kept
from tests.compat.releases import for_each, launch


def assert_answered_as_before(release, daemon, name, case):
    recorded = release.record("http")[name]
    described, refusals = routes.describe_case(daemon, *case)
    assert described["status"] == recorded["status"], f"{name}: {refusals}"
    assert_kept({name: recorded}, {name: described})


def cases(release, *, of_unknown_fields):
    """Those are ignored now, so that refusal is kept only under --strict-requests."""
    names = release.http_requests.CASES
    return [name for name in names if name.endswith(", unsupported") == of_unknown_fields]


@for_each("name", lambda release: cases(release, of_unknown_fields=False))
def test_a_route_takes_its_fields_and_keeps_the_shape_of_its_answers(release, daemon, name):
    assert_answered_as_before(release, daemon, name, release.http_requests.CASES[name])


def test_a_strict_daemon_answers_every_case_as_before(release, daemons):
    daemon = launch(release.prepare(daemons), strict_requests=True).wait_ready()
    assert cases(release, of_unknown_fields=True)
    for name, case in release.http_requests.CASES.items():
        assert_answered_as_before(release, daemon, name, case)


def test_an_unknown_model_is_refused_as_it_was(release, daemons):
    daemon = launch(release.prepare(daemons), model=["~/model", "~/other"]).wait_ready()
    for name, case in release.http_requests.CASES_OF_TWO_MODELS.items():
        assert_answered_as_before(release, daemon, name, case)


def test_every_metric_keeps_its_name_and_labels(release, daemon):
    now = routes.describe_metrics(daemon, release.http_requests.KEY)
    assert_kept(release.record("metrics"), now)
