import asyncio

import pytest

from draftwood.server.cluster.mailbox import Letter, Mailbox, Sender
from draftwood.spec.outputs import Output


def letter(sender, tokens):
    return Letter(sender, True, None, [("request", Output("request", tokens))])


def test_a_letter_is_in_the_tray_once_it_is_posted():
    async def main():
        mailbox = Mailbox("127.0.0.1")
        async with mailbox.open() as tray:
            senders = {name: await Sender.connect(mailbox.address) for name in "ab"}
            letters = [letter("a", [1]), letter("b", list(range(200_000))), letter("a", [2])]
            for each in letters:
                await senders[each.sender].post(each)
            assert await tray.take() == letters

    asyncio.run(main())


def test_a_caller_without_the_key_is_hung_up_on_and_disturbs_nobody():
    async def main():
        mailbox = Mailbox("127.0.0.1")
        async with mailbox.open() as tray:
            stranger = await Sender.connect(mailbox.address._replace(key=bytes(32)))
            with pytest.raises((EOFError, ConnectionError)):
                await stranger.post(letter("stranger", [1]))
            await (await Sender.connect(mailbox.address)).post(letter("replica", [2]))
            assert await tray.take() == [letter("replica", [2])]

    asyncio.run(main())


def test_posting_fails_once_the_front_end_has_gone():
    async def main():
        mailbox = Mailbox("127.0.0.1")
        async with mailbox.open():
            sender = await Sender.connect(mailbox.address)
            await sender.post(letter("replica", [1]))
        with pytest.raises((EOFError, ConnectionError)):
            await sender.post(letter("replica", [2]))

    asyncio.run(main())
