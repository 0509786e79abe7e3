from dataclasses import replace

from drainer.core import holds
from drainer.core.names import FINALIZER
from drainer.core.objects import Owner
from drainer.core.pod import Hold, Pod

QUEUE = "replicaset-controller"


def held(number, owner, since=100.0, until=125.0):
    hold = Hold(since=since, until=until, min_drain=1, queue=QUEUE)
    return Pod(
        "ns",
        f"p{number}",
        f"u{number}",
        str(number),
        finalizers=(FINALIZER,),
        owner=Owner(uid=owner),
        hold=hold,
    )


def test_only_kubernetes_own_controllers_are_rationed():
    pod = held(1, "a")
    assert holds.queue_of(f"system:serviceaccount:kube-system:{QUEUE}", pod) == QUEUE
    assert holds.queue_of("system:kube-controller-manager", pod) == QUEUE
    assert holds.queue_of(f"system:serviceaccount:tenant:{QUEUE}", pod) == ""


def test_two_replica_sets_may_be_held_with_any_number_of_pods_each():
    others = [held(1, "a"), held(2, "a"), held(3, "b")]
    assert holds.has_room(held(4, "b"), QUEUE, others, 101)
    assert not holds.has_room(held(4, "c"), QUEUE, others, 101)
    assert holds.has_room(held(4, "c"), "", others, 101)


def test_a_released_or_expired_or_endless_record_takes_no_room():
    for spent in (
        replace(held(2, "b"), finalizers=()),
        held(2, "b", 50, 75),
        held(2, "b", 50, 9e9),
        held(2, "b", 9e8, 9e9),
    ):
        assert holds.has_room(held(3, "c"), QUEUE, [held(1, "a"), spent], 101)


def test_of_six_marked_together_exactly_the_first_two_stay():
    six = [held(number, str(number)) for number in range(8, 14)]
    stay = [pod.name for pod in six if holds.has_room(pod, QUEUE, holds.marked_before(pod, six), 100.1)]
    assert stay == ["p8", "p9"]


def test_a_record_covers_the_second_run_of_admission_but_not_a_later_deletion():
    assert [holds.is_current(held(1, "a"), now) for now in (100, 126, 140)] == [True, True, False]
