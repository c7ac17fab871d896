"""Lifecycle transitions on a thread of their own, so that the executor keeps answering while an engine builds."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import rclpy.task
from lifecycle_msgs.srv import ChangeState
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.lifecycle import LifecycleNode

from tkdnn_ros.node.rclpy_internals import available_transitions, lifecycle_state

log = logging.getLogger(__name__)


class Transitions:
    """Takes over the node's `change_state` service, and runs one transition at a time."""

    def __init__(self, node: LifecycleNode) -> None:
        self._node = node
        self._thread = ThreadPoolExecutor(1, "lifecycle")
        self._current: Future[Any] | None = None
        service = next(service for service in node.services if service.srv_type is ChangeState)
        self._change_state, service.callback = service.callback, self._on_request
        # In the default group, a request that is under way would keep every other callback waiting.
        service.callback_group = ReentrantCallbackGroup()
        service.callback_group.add_entity(service)

    @property
    def state(self) -> str:
        return lifecycle_state(self._node)

    def start(self, transitions: Callable[[], Any]) -> Future[Any]:
        self._current = self._thread.submit(transitions)
        return self._current

    @property
    def is_busy(self) -> bool:
        """Whether a transition or a reload is under way."""
        return self._current is not None and not self._current.done()

    async def run(self, work: Callable[[], Any]) -> Any:
        """For a service's callback: does the work in a transition's place, while the executor goes on."""
        executor = self._node.executor
        done = rclpy.task.Future(executor=executor)

        def finish(_: object) -> None:
            done.set_result(None)
            executor.wake()

        outcome = self.start(work)
        outcome.add_done_callback(finish)
        await done
        return outcome.result()

    def close(self) -> None:
        self._thread.shutdown()

    async def _on_request(self, request: Any, response: Any) -> Any:
        name = request.transition.label or f"transition {request.transition.id}"
        state = self.state
        response.success = False
        if self.is_busy:
            log.warning(
                "Refused %s: the node is still %s. Ask again when that is done.",
                name,
                "reloading" if state in ("active", "inactive") else state,
            )
            return response
        if not self._is_available(request.transition):
            # rclpy would raise, and take the executor down.
            log.warning("Refused %s: the node is %s, and has no such transition from there.", name, state)
            return response
        return await self.run(lambda: self._change_state(request, response))

    def _is_available(self, transition: Any) -> bool:
        return any(
            transition.label == label if transition.label else transition.id == number
            for number, label in available_transitions(self._node)
        )
