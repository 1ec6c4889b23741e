# SPDX-License-Identifier: GPL-2.0
"""Rounds of every kind of trouble, in a seeded order, until there have been enough."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from lib.frwr.device import Session

from ..guest import DEBUG, shell, wait_until
from . import adapter, sample_target, scripted, troubles
from .loads import Load, await_checks
from .sites import LOCAL, MLX5, ON_THE_WIRE
from .stage import WITH_LIBRARY, Scene, Stage
from .troubles import Trouble

_COPIES: list[Callable[[Session], None]] = [scripted.download, scripted.upload]


def _with_the_scripted_peer(chance: random.Random) -> Trouble:
    def misbehave_and_inject_faults(_: Stage, scene: Scene) -> int:
        scripted.start()
        for what in chance.sample(sorted(scripted.MISBEHAVIOUR), 4):
            scripted.withstands(chance.choice([scripted.STRICT, scene.site.address]), what)
        with scripted.connected() as session:
            for fault in ["post", "execution", "mr-mapping"] + ["kmalloc"] * DEBUG:
                step = partial(chance.choice(_COPIES), session)
                scripted.with_fault(fault, chance.randrange(20), step)
                step()
        scripted.holds_nothing()
        scripted.stop()
        return 0

    return misbehave_and_inject_faults


def _with_the_sample_target(chance: random.Random) -> Trouble:
    def serve_from_safe_rust(_: Stage, scene: Scene) -> int:
        return sample_target.serve_and_cut(scene.site, chance)

    return serve_from_safe_rust


@contextlib.contextmanager
def _every_load(scene: Scene) -> Iterator[list[Load]]:
    """Gives the loads that it adds to the scene's own."""
    if not WITH_LIBRARY:
        yield []
        return
    with sample_target.serving(scene.site) as (_, load):
        yield [load]
        await_checks([load], 2)


def fail_the_qps(_: Stage, scene: Scene) -> int:
    """A fatal error cuts every load at once, and at both ends."""
    times = 3
    # An NVMe controller counts as one disconnect, but has two connections.
    loads, connections = (4, 6) if WITH_LIBRARY else (2, 3)
    with _every_load(scene) as added:
        for _time in range(times):
            _fail_and_await(connections)
            scene.await_checks(1)
            await_checks(added, 1)
    return times * loads


def _fail_and_await(connections: int) -> None:
    goal = adapter.connections() + connections
    adapter.fail_connections()
    wait_until(lambda: adapter.connections() >= goal, "every load has connected again")


def _with_failing_requests(chance: random.Random) -> Trouble:
    def fail_work_requests(_: Stage, scene: Scene) -> int:
        """Each cuts one end of a busy connection. No load waits for another, so it is cheap."""
        times = 10 if DEBUG else 200
        with _every_load(scene):
            before = adapter.connections()
            for _time in range(times):
                adapter.fail_a_work_request(chance.randrange(10, 60))
            scene.await_checks(2)
        # Two failures can hit the two ends of one connection.
        return min(times, adapter.connections() - before)

    return fail_work_requests


def _rounds_on_software(stage: Stage, chance: random.Random) -> list[tuple[Scene, Trouble]]:
    rounds = [(s, trouble) for s in stage.scenes for trouble in troubles.for_site(s.site)]
    # A round on the wire takes several times as long.
    rounds += [(s, trouble) for s, trouble in rounds if not s.site.peer] * (1 if DEBUG else 6)
    if WITH_LIBRARY:
        own = [_with_the_scripted_peer(chance), _with_the_sample_target(chance)]
        rounds += [(s, trouble) for s in stage.scenes for trouble in own if not s.site.peer]
    return rounds


def _rounds_on_mlx5(stage: Stage, chance: random.Random) -> list[tuple[Scene, Trouble]]:
    own = [fail_the_qps, *[_with_failing_requests(chance)] * 4]
    own += [_with_the_sample_target(chance)] * WITH_LIBRARY
    return [(stage.scenes[0], trouble) for trouble in troubles.for_site(MLX5) + own]


def main(devices: str, seconds: int, disconnects: int, seed: int) -> None:
    """Ends after so many seconds, or else after so many disconnects if that is not 0."""
    chance, on_mlx5 = random.Random(seed), devices == "mlx5"
    if on_mlx5:
        adapter.add()
    stage = Stage([MLX5] if on_mlx5 else LOCAL + ON_THE_WIRE)
    if DEBUG:
        shell("allow_allocation_faults")
    rounds = (_rounds_on_mlx5 if on_mlx5 else _rounds_on_software)(stage, chance)

    start, cuts = time.monotonic(), 0
    done = Counter[str]()
    deck: list[tuple[Scene, Trouble]] = []
    while True:
        elapsed = int(time.monotonic() - start)
        progress = cuts / disconnects if disconnects else elapsed / seconds
        if progress >= 1:
            break
        deck = deck or chance.sample(rounds, len(rounds))
        scene, trouble = deck.pop()
        if DEBUG and trouble in troubles.CLOSE_A_PORT and progress < 3 / 4:
            continue
        what = troubles.title(trouble)
        print(f"{progress:4.0%}, {elapsed} s, {cuts} disconnects; {scene.site.name}: {what}")
        cuts += stage.round(scene, trouble)
        done[what] += 1
        if on_mlx5:
            adapter.saw_no_misuse()
    stage.unload()
    if on_mlx5:
        adapter.holds_nothing()
        adapter.remove()
    checks = sum(scene.checks() for scene in stage.scenes)
    print(", ".join(f"{what}: {count}" for what, count in sorted(done.items())))
    print(f"{done.total()} rounds, {cuts} forced disconnects, {checks} reads checked, none wrong")
