"""Break glass: take drainer's finalizer off pods, drained or not. Needs no running drainer."""

import argparse
import asyncio
import re
from contextlib import suppress

from drainer.cli import options
from drainer.cli.output import CommandError, complain, show, show_json
from drainer.core.objects import Model
from drainer.core.pod import Pod
from drainer.core.track import count
from drainer.kube import pods
from drainer.kube.api import Api, ApiError, connect

_BATCH = 16


class Result(Model):
    dry_run: bool
    released: list[str]
    errors: list[str]


def pod_name(text: str) -> str:
    found = re.fullmatch(r"(?:(?:pods?|po)/)?([a-z0-9](?:[-.a-z0-9]{0,251}[a-z0-9])?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME or pod/NAME; give the namespace with -n")
    return found[1]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pods", nargs="*", type=pod_name, metavar="POD", help="NAME or pod/NAME")
    parser.add_argument("--all", action="store_true", help="every pod that drainer has armed or holds")
    parser.add_argument("--dry-run", action="store_true", help="only print what would be released")
    options.add_scope(parser, default="the context's")


def _held(pod: Pod) -> bool:
    return pod.has_finalizer or (pod.mark is not None and not pod.terminating)


async def _release(api: Api, pod: Pod) -> None:
    # A terminating pod keeps its label, so that a leader sees the release and records the outcome.
    await (pods.release(api, pod) if pod.terminating else pods.forget(api, pod))


async def _named(api: Api, namespace: str, names: list[str], errors: list[str]) -> list[Pod]:
    chosen = []
    for name in dict.fromkeys(names):
        pod = await pods.get(api, namespace, name)
        if pod is None:
            errors.append(f'pod "{name}" not found in namespace {namespace}')
        elif _held(pod):
            chosen.append(pod)
        else:
            complain("warning", f"drainer does not hold {pod}")
    return chosen


async def _mention_others(api: Api, namespace: str) -> None:
    with suppress(ApiError):  # the user may see only this namespace
        marked = [pod async for pod in pods.each(api, None, pods.MARKED)]
        if others := sum(_held(pod) and pod.namespace != namespace for pod in marked):
            complain("warning", f"left {count(others, 'pod')} in other namespaces; add -A for those")


async def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.pods) == arguments.all:
        raise CommandError("name the pods to release, or pass --all, but not both")
    if arguments.pods and arguments.all_namespaces:
        raise CommandError("a pod's name needs its namespace: use -n, not -A")
    released: list[str] = []
    errors: list[str] = []
    async with connect(arguments.kubeconfig, arguments.context) as api:
        namespace = arguments.namespace or api.namespace

        async def release(pod: Pod) -> None:
            try:
                if not arguments.dry_run:
                    await _release(api, pod)
            except ApiError as error:  # one refusal must not keep the others held
                errors.append(f"cannot release {pod}: {error}")
                return
            released.append(str(pod))

        if arguments.all:
            chosen = list(
                filter(_held, await pods.touched(api, None if arguments.all_namespaces else namespace))
            )
        else:
            chosen = await _named(api, namespace, arguments.pods, errors)
        for start in range(0, len(chosen), _BATCH):
            await asyncio.gather(*map(release, chosen[start : start + _BATCH]))
        if arguments.all and not arguments.all_namespaces and not arguments.namespace:
            await _mention_others(api, namespace)
    for error in errors:
        complain("error", error)
    if arguments.output == "json":
        show_json(Result(dry_run=arguments.dry_run, released=sorted(released), errors=errors))
    elif released or errors:
        show(f"{pod} released{' (dry run)' if arguments.dry_run else ''}" for pod in sorted(released))
    else:
        show([f"Nothing to release in {'any namespace' if arguments.all_namespaces else namespace}."])
    return int(bool(errors))
