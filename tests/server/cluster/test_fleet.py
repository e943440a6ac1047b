from draftwood.server.cluster.fleet import SILENT_S, Fleet
from draftwood.server.cluster.reports import Reloaded, Report


def test_a_reloads_outcome_is_known_once_a_replica_answers_or_is_lost():
    fleet, up = Fleet(), object()
    fleet.update(Report("silent", True, up, [], Reloaded(1)), 0)
    for name, info, reloaded in (
        ("reading", up, Reloaded(1, "an earlier fault")),
        ("done", up, Reloaded(2)),
        ("refused", up, Reloaded(2, "damaged")),
        ("crashed", None, Reloaded(1)),
    ):
        fleet.update(Report(name, True, info, [], reloaded), SILENT_S)
    fleet.forget_silent(SILENT_S)
    reading, *others = (fleet.reload_outcome(name, 2) for name in ("reading", "done", "refused", "crashed", "silent"))
    assert reading is None
    assert [each.error for each in others] == [None, "damaged", "its engine is restarting", "it stopped reporting"]
