"""The webhooks' registration, and the certificate by which the API server trusts them."""

import asyncio
import base64
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from drainer.cli.doctor.findings import Finding, failure, ok, skipped, warning
from drainer.cli.doctor.selectors import matches
from drainer.cli.installation import Installation, Json, objects
from drainer.cli.output import some
from drainer.core import reach
from drainer.core.track import count
from drainer.kube.api import path
from drainer.kube.install import WEBHOOK_CONFIGURATIONS
from drainer.kube.probe import probe
from drainer.settings import Settings

ARMING = reach.ARMING
_RESTORE = "run `helm upgrade`, which restores them"


async def _named(found: Installation, at: str, name: str) -> list[Json]:
    # By a list, as that is the verb which drainer's own role has.
    return [item async for item in objects(found.api, at, {"fieldSelector": f"metadata.name={name}"})]


async def webhooks(found: Installation) -> dict[str, Json]:
    return {
        hook["name"]: hook
        for resource in WEBHOOK_CONFIGURATIONS
        for configuration in await _named(found, path(resource), found.names.name)
        for hook in configuration.get("webhooks") or ()
    }


async def certificate(found: Installation) -> bytes:
    secrets = await _named(found, path("secrets", found.names.namespace), found.names.secret)
    return base64.b64decode((secrets[0].get("data") or {}).get("tls.crt", "")) if secrets else b""


def bundle(hook: Json) -> bytes:
    return base64.b64decode(hook["clientConfig"].get("caBundle") or "")


def judge_webhooks(
    hooks: Mapping[str, Json], settings: Settings, namespaces: Mapping[str, Mapping[str, str]]
) -> Iterator[Finding]:
    """`namespaces` are those with opted-in pods, and their labels."""
    wanted = {ARMING, "updates.drainer.io", "deletions.drainer.io", "annotations.drainer.io"}
    wanted |= {"ingresses.drainer.io"} if settings.ingress_status.enabled else set()
    wanted |= {
        f"fleet-{number}.{ARMING}"
        for number, fleet in enumerate(settings.haproxy.fleets)
        if fleet.protect_in_kube_system and fleet.namespace == "kube-system"
    }
    services = {name: hook["clientConfig"].get("service") or {} for name, hook in hooks.items()}
    own = (settings.namespace, settings.name)
    faults = {
        "not registered": wanted - hooks.keys(),
        "not pointed at drainer's Service": {
            name for name, to in services.items() if (to.get("namespace"), to.get("name")) != own
        },
        "set to refuse requests while drainer is down": {
            name for name, hook in hooks.items() if hook.get("failurePolicy") != "Ignore"
        },
    }
    for fault, names in faults.items():
        if names:
            yield failure("webhooks", f"{fault}: {some(names)}", _RESTORE)
    if not any(faults.values()):
        yield ok("webhooks", f"{count(len(hooks), 'webhook')} registered, each failing open")
    if ARMING in hooks and not settings.observing and f"try-2.{ARMING}" not in hooks:
        message = f"{ARMING} has no further try, so a drainer pod's death leaves new pods unarmed"
        yield warning("webhooks", message, _RESTORE)
    selector = hooks.get(ARMING, {}).get("namespaceSelector")
    if unseen := [name for name, labels in namespaces.items() if not matches(selector, labels)]:
        yield failure(
            "webhooks",
            f"pods are opted in where the webhooks do not look: {some(unseen)}",
            "label those namespaces to match webhooks.namespaceSelector, or widen it",
        )


async def check_reach(found: Installation) -> Finding:
    port = found.settings.ports.webhook
    if fault := await probe(found.names, port):  # one call may meet a drainer replica that is stopping
        await asyncio.sleep(0.5)
        fault = await probe(found.names, port)
    if fault is None:
        return ok("webhooks", f"the API server reaches them, on TCP {port}")
    return judge_reach(fault)


def judge_reach(fault: reach.Fault) -> Finding:
    return (skipped if fault.cause is reach.Cause.UNTESTED else failure)("webhooks", fault.message, fault.fix)


def _trusts(pem: bytes, served: x509.Certificate, now: datetime) -> bool:
    try:
        anchors = x509.load_pem_x509_certificates(pem)
    except ValueError:
        return False
    for anchor in anchors:
        with suppress(ValueError, TypeError, InvalidSignature):
            served.verify_directly_issued_by(anchor)
            if now < anchor.not_valid_after_utc:
                return True
    return served in anchors


def judge_certificate(pem: bytes, hooks: Collection[Json], settings: Settings, now: datetime) -> Finding:
    host, kubectl = f"{settings.name}.{settings.namespace}.svc", f"kubectl -n {settings.namespace}"
    fix = f"drainer renews it while it runs; see why it does not: {kubectl} logs deploy/{settings.name}"
    if settings.certificates.cert_manager:
        fix = f"check cert-manager and its cainjector: {kubectl} describe certificate {settings.name}"
    try:
        served = x509.load_pem_x509_certificate(pem)
        hosts = served.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return failure("certificate", f"Secret {settings.name}-tls holds no usable certificate", fix)
    ends = served.not_valid_after_utc
    when = f"{ends:%Y-%m-%d %H:%M} UTC"
    if host not in hosts.get_values_for_type(x509.DNSName):
        return failure("certificate", f"it is not for {host}", fix)
    if ends <= now:
        return failure("certificate", f"it expired at {when}, so no pod is armed", fix)
    if wary := [hook["name"] for hook in hooks if not _trusts(bundle(hook), served, now)]:
        return failure("certificate", f"not trusted by the caBundle of {some(wary)}", fix)
    if ends - now < (ends - served.not_valid_before_utc) / 6:  # renewal is due at a third
        return warning("certificate", f"it expires at {when}, and its renewal is overdue", fix)
    return ok("certificate", f"valid until {when}" + (", and in every webhook's bundle" if hooks else ""))
