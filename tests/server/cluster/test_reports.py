import asyncio

import pytest

from draftwood.server.cluster.reports import FleetState, Report, ReportClient, ReportServer
from draftwood.spec.outputs import Output


def report(sender, tokens):
    return Report(sender, True, None, [("request", Output("request", tokens))])


def test_a_report_is_in_the_queue_once_it_is_sent_and_gets_the_fleets_state():
    async def main():
        report_server = ReportServer("127.0.0.1")
        async with report_server.open() as queue:
            senders = {name: await ReportClient.connect(report_server.address) for name in "ab"}
            reports = [report("a", [1]), report("b", list(range(200_000))), report("a", [2])]
            for count, each in enumerate(reports):
                report_server.state = FleetState(count, True)
                assert await senders[each.sender].send(each) == (count, True)
            assert await queue.take() == reports

    asyncio.run(main())


def test_a_caller_without_the_key_is_hung_up_on_and_disturbs_nobody():
    async def main():
        report_server = ReportServer("127.0.0.1")
        async with report_server.open() as queue:
            stranger = await ReportClient.connect(report_server.address._replace(key=bytes(32)))
            with pytest.raises((EOFError, ConnectionError)):
                await stranger.send(report("stranger", [1]))
            await (await ReportClient.connect(report_server.address)).send(report("replica", [2]))
            assert await queue.take() == [report("replica", [2])]

    asyncio.run(main())


def test_sending_fails_once_the_front_end_has_gone():
    async def main():
        report_server = ReportServer("127.0.0.1")
        async with report_server.open():
            sender = await ReportClient.connect(report_server.address)
            await sender.send(report("replica", [1]))
        with pytest.raises((EOFError, ConnectionError)):
            await sender.send(report("replica", [2]))

    asyncio.run(main())
