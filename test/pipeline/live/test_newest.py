from queue import Queue
from threading import Event, Thread

from tkdnn_ros.pipeline.live.newest import NewestOnly


def test_items_that_come_during_the_work_give_way_to_the_newest():
    seen, proceed = Queue(), Event()
    worker = NewestOnly(lambda item: (seen.put(item), proceed.wait()))
    thread = Thread(target=worker.run, daemon=True)
    thread.start()
    assert worker.offer("a") is None and seen.get(timeout=30) == "a"
    assert [worker.offer(item) for item in "bcd"] == [None, "b", "c"]
    proceed.set()
    assert seen.get(timeout=30) == "d"
    assert worker.stop() is None and worker.offer("e") == "e"
    thread.join(30)
    assert not thread.is_alive() and seen.empty()
