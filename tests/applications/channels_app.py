"""Django Channels with three servers: messages, a full channel, rounds of broadcasts, and a flush."""

import asyncio

from channels.exceptions import ChannelFull
from channels.layers import channel_layers
from common import PATIENCE, URL, rounds
from django.conf import settings
from redis import Redis

BACKEND = "channels_redis.core.RedisChannelLayer"
settings.configure(
    CHANNEL_LAYERS={"default": {"BACKEND": BACKEND, "CONFIG": {"hosts": [URL]}}}
)
ledger = Redis.from_url(URL)


def message(number):
    return {"type": "chat.message", "number": number}


async def exchange(sending, receivers):
    """Returns one message for each receiver. They listen while it is being sent."""
    receiving = (layer.receive(channel) for layer, channel in receivers)
    *messages, _ = await asyncio.wait_for(asyncio.gather(*receiving, sending), PATIENCE)
    return messages


async def features(sender, consumers):
    # A named channel is shared, like those of `runworker`. A consumer's is its own.
    for layer, channel in [(consumers[0][0], "thumbnails"), *consumers]:
        sending = sender.send(channel, message(channel))
        assert await exchange(sending, [(layer, channel)]) == [message(channel)]

    for number in range(sender.capacity):
        await sender.send("unserved", message(number))
    try:
        await sender.send("unserved", message("too many"))
    except ChannelFull:
        pass
    else:
        raise AssertionError("the channel has no limit")


async def main():
    # Each server's layer has one key for all its consumers, with a random name.
    layers = [channel_layers.make_backend("default") for _ in range(3)]
    consumers = [(layer, await layer.new_channel()) for layer in layers * 2]
    await features(layers[0], consumers)

    for layer, channel in consumers:
        await layer.group_add("everyone", channel)
    for number in rounds():
        sender, room = layers[number % 3], f"room-{number}"
        for layer, channel in consumers[:3]:
            await layer.group_add(room, channel)
        await sender.group_discard(room, consumers[0][1])
        sending = sender.group_send(room, message(room))
        assert await exchange(sending, consumers[1:3]) == [message(room)] * 2
        # Whoever got the room's message by mistake would read it here.
        sending = sender.group_send("everyone", message(number))
        assert await exchange(sending, consumers) == [message(number)] * len(consumers)
        for layer, channel in consumers[1:3]:
            await layer.group_discard(room, channel)

    for layer in layers[1:]:
        await layer.close_pools()
    await layers[0].send("unread", message(0))
    assert ledger.exists("asgi:group:everyone", "asgiunread") == 2
    ledger.set("other", "kept")
    # Its script declares no keys, and finds them with KEYS.
    await layers[0].flush()
    assert ledger.keys("asgi*") == []
    assert ledger.get("other") == b"kept"


asyncio.run(main())
