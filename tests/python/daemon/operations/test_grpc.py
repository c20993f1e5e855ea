"""The daemon as any gRPC client sees it. The messages are learnt through reflection."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from oracle import Language, Oracle, make_config, tokens, train

Code = grpc.StatusCode


@pytest.fixture
def cluster(start_daemon, attach):
    """A daemon with a job that must come through each test unharmed."""
    daemon = start_daemon()
    engine = attach(Language(), make_config(zerod={"address": daemon.address}))
    engine.backward(engine(tokens(0)))
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)

        def message(name, **fields):
            return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"zerod.v1.{name}"))(
                **fields
            )

        yield SimpleNamespace(daemon=daemon, channel=channel, database=database, message=message)
    engine.step()
    oracle = Oracle(Language())
    oracle.step([tokens(0)])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    assert train(engine, [tokens(1)]).outcome == "applied"


class Stream:
    def __init__(self, cluster, method):
        self._outgoing = queue.SimpleQueue()
        call = cluster.channel.stream_stream(f"/zerod.v1.{method}")
        self._replies = call(iter(self._outgoing.get, None), timeout=60)

    def ask(self, request):
        self._outgoing.put(request if isinstance(request, bytes) else request.SerializeToString())
        return next(self._replies)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outgoing.put(None)
        self._replies.cancel()


def test_health_and_reflection(cluster):
    services = {"zerod.v1.Admin", "zerod.v1.Coordinator", "zerod.v1.Reader", "zerod.v1.Shard"}
    assert services <= set(cluster.database.get_services())
    health = health_pb2_grpc.HealthStub(cluster.channel)
    for service in ["", *services]:
        reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    status = cluster.message("ClusterStatus")
    status.ParseFromString(cluster.channel.unary_unary("/zerod.v1.Admin/GetStatus")(b"", 60))
    assert [daemon.address for daemon in status.daemons] == [cluster.daemon.address]


def attach_message(cluster, tensor=(), **fields):
    spec = {
        "tensors": [{"name": "w", "kind": 1, "dtype": 1, "shape": [4], **dict(tensor)}],
        "rule": {"name": "sgd"},
        "groups": 1,
    }
    sound = {
        "protocol_version": 1,
        "job": "raw",
        "min_trainers": 1,
        "step_timeout_s": 9,
        "host": "h",
    }
    return cluster.message("TrainerMessage", attach={**sound, "spec": spec, **fields})


def test_bad_control_messages(cluster):
    cases = [
        (b"\xff\xff\xff", Code.INVALID_ARGUMENT, "not a valid"),
        (cluster.message("TrainerMessage", seal={}), Code.FAILED_PRECONDITION, "must be Attach"),
        (
            attach_message(cluster, protocol_version=9),
            Code.FAILED_PRECONDITION,
            "upgrade the daemons",
        ),
        (attach_message(cluster, step_timeout_s=float("nan")), Code.INVALID_ARGUMENT, "timeout"),
        (attach_message(cluster, {"shape": [-1]}), Code.INVALID_ARGUMENT, "dimension of -1"),
        (attach_message(cluster, {"shape": [2**40] * 2}), Code.INVALID_ARGUMENT, "more than"),
        (attach_message(cluster, {"shape": [2**40]}), Code.RESOURCE_EXHAUSTED, "needs 8.0 TiB"),
        (attach_message(cluster, {"dtype": 77}), Code.INVALID_ARGUMENT, "dtype is unknown"),
        (attach_message(cluster, {"group": 3}), Code.INVALID_ARGUMENT, "group 3 of 1"),
    ]
    for request, code, phrase in cases:
        with Stream(cluster, "Coordinator/Train") as stream, pytest.raises(grpc.RpcError) as caught:
            stream.ask(request)
        assert (caught.value.code(), phrase in caught.value.details()) == (code, True), phrase


def test_limits_on_message_size_and_counts(cluster):
    many_tensors = attach_message(cluster)
    for _ in range(2**20):
        many_tensors.attach.spec.tensors.add()
    many_groups = attach_message(cluster)
    many_groups.attach.spec.groups = 2**16 + 1
    cases = [
        (bytes(2**26), Code.INVALID_ARGUMENT, "not a valid"),  # The largest that is read.
        (many_tensors, Code.INVALID_ARGUMENT, "1048577 tensors, and the limit is 262144"),
        (many_groups, Code.INVALID_ARGUMENT, "1 to 65536 parameter groups, not 65537"),
        (bytes(2**26 + 1), Code.RESOURCE_EXHAUSTED, "larger than max"),
    ]
    for request, code, phrase in cases:
        with Stream(cluster, "Coordinator/Train") as stream, pytest.raises(grpc.RpcError) as caught:
            stream.ask(request)
        assert caught.value.code() == code, caught.value.details()
        assert phrase in caught.value.details()


def test_bad_frames(cluster):
    status = cluster.daemon.status()
    (job,) = status["jobs"]
    stamp = {"job_id": job["id"], "term": job["term"], "attempt": job["attempt"]}
    push = {"sequence": 2**40, "weight": 1, "scale": 1}
    bias = {"tensor": 3, "dtype": 1}  # block.0.bias, of 96 elements

    with Stream(cluster, "Shard/Transfer") as lane:

        def ask(payload=b"", **fields):
            request = {"stamp": stamp, "member_id": 1, **fields}
            reply = cluster.message("ReplyFrame")
            reply.ParseFromString(
                lane.ask(cluster.message("RequestFrame", request=request, payload=payload))
            )
            return reply

        assert ask(open={"daemon_id": status["daemons"][0]["id"]}).reply.error.code == 0
        ones = b"\0\0\x80\x3f" * 96
        box = {**bias, "box": {"offset": [90], "extent": [96]}}
        for reply, code in [
            (ask(), Code.INVALID_ARGUMENT),
            (ask(fetch={}, pieces=[{**bias, "tensor": 999}]), Code.OUT_OF_RANGE),
            (ask(fetch={}, pieces=[{**bias, "chunk": 1}]), Code.OUT_OF_RANGE),
            (ask(fetch={"slot": "secrets"}, pieces=[bias]), Code.INVALID_ARGUMENT),
            (ask(ones, push=push, pieces=[box]), Code.OUT_OF_RANGE),
            (ask(ones[4:], push=push, pieces=[bias]), Code.INVALID_ARGUMENT),
            (ask(ones, push={**push, "scale": 0}, pieces=[bias]), Code.INVALID_ARGUMENT),
            (ask(ones, push={**push, "sequence": 0}, pieces=[bias]), Code.ALREADY_EXISTS),
            (ask(ones, push=push, pieces=[bias], member_id=7), Code.ABORTED),
            (ask(ones, push=push, pieces=[bias], stamp={**stamp, "attempt": 0}), Code.ABORTED),
            (ask(ones, write={}, pieces=[bias]), Code.FAILED_PRECONDITION),
        ]:
            assert reply.reply.error.code == code.value[0], reply
        assert ask(fetch={}, pieces=[bias]).payload == bytes(
            Language().block[0].bias.detach().untyped_storage()
        )
        assert "the limit is" in ask(bytes(2**20 + 1), push=push).reply.error.message


@pytest.mark.parametrize(
    "method", ["Coordinator/Train", "Coordinator/Join", "Reader/Read", "Admin/DeleteJob"]
)
def test_random_bytes(cluster, method):
    generator = random.Random(0)
    for _ in range(50):
        with Stream(cluster, method) as stream, pytest.raises(grpc.RpcError) as caught:
            stream.ask(generator.randbytes(generator.randrange(40)))
        assert caught.value.code() in (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION)


def test_a_daemon_that_cancels_a_call_is_passed_over(start_daemon, attach):
    """A daemon that is stopping does so, which is not the user's Ctrl-C."""
    cancelled = []

    def cancel(_, context):
        cancelled.append(True)
        context.abort(Code.CANCELLED, "CANCELLED")

    class Stopping(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.unary_unary_rpc_method_handler(cancel)

    stopping = grpc.server(ThreadPoolExecutor(1), handlers=[Stopping()])
    port = stopping.add_insecure_port("127.0.0.1:0")
    stopping.start()
    try:
        addresses = f"127.0.0.1:{port},{start_daemon().address}"
        engine = attach(Language(), make_config(zerod={"address": addresses}))
    finally:
        stopping.stop(None).wait(60)
    assert cancelled
    assert train(engine, [tokens(0)]).outcome == "applied"
