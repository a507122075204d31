"""The frames that a release's client sent get the same kinds of answer from today's daemon."""

from tests.compat import frames
from tests.compat.comparison import assert_kept


def test_every_request_ends_as_it_did_and_its_answers_keep_their_shape(release, daemon):
    recorded = release.record("socket")
    endings, shapes = frames.replay(daemon, frames.read_frames(release.folder / "frames.txt"))
    for request, ending in recorded["endings"].items():
        assert frames.spell_ending(endings[request]) == ending, f"{request}: {endings[request]}"
    assert_kept(recorded["answers"], shapes)
