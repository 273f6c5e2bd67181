"""Writes reach the pool from the workers of joblib, billiard and multiprocess, and through torch's tensors."""

import copy
import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import billiard
import cloudpickle
import dill
import joblib
import multiprocess
import numpy as np
import pytest
import torch
import workers
from joblib.externals.loky import get_reusable_executor
from support import PATIENCE, Daemon, child, eventually, finish, run_python, used_bytes

import tensord


def with_joblib(backend):
    def run(function, rows):
        try:
            return joblib.Parallel(2, backend=backend, timeout=PATIENCE)(joblib.delayed(function)(row) for row in rows)
        finally:
            get_reusable_executor(reuse=True).shutdown()

    return run


def with_pool_of(library):
    def run(function, rows):
        pool = library.get_context("fork").Pool(1)
        try:
            return [pool.apply_async(function, (row,)).get(PATIENCE) for row in rows]
        finally:
            pool.close()
            pool.join()

    return run


POOLS = {
    "joblib's loky": with_joblib("loky"),
    "joblib's multiprocessing": with_joblib("multiprocessing"),
    "billiard": with_pool_of(billiard),
    "multiprocess": with_pool_of(multiprocess),
    "multiprocessing": with_pool_of(multiprocessing),
}


# loky takes the import of torch for a leak.
@pytest.mark.filterwarnings("ignore:A worker stopped")
@pytest.mark.parametrize("pool", POOLS)
def test_a_worker_writes_the_callers_memory_and_returns_the_same(client, pool):
    t = client.zeros((4, 2))
    rows = [t[0], t.torch()[1], torch.from_dlpack(t[2]), torch.from_numpy(t.numpy()[3])]
    returned = POOLS[pool](workers.mark, rows)
    assert t.numpy().tolist() == [[1, 1]] * 4

    t.numpy()[:] = np.arange(4)[:, None]
    for given in (rows, returned):
        assert [row.numpy().tolist() for row in given] == t.numpy().tolist()
    assert [type(row) for row in returned] == [type(row) for row in rows]


@pytest.mark.parametrize("pool", ["billiard", "multiprocessing"])
def test_a_dtype_that_torch_pickles_without_a_typed_storage_is_shared_too(client, pool):
    t = client.zeros(2, "uint16")
    (returned,) = POOLS[pool](workers.mark, [t.torch()])
    assert (returned.dtype, t.numpy().tolist()) == (torch.uint16, [1, 1])


def test_a_closure_takes_its_tensors_along(client):
    bundle = tensord.Bundle({"counts": client.zeros(2)})
    POOLS["joblib's loky"](lambda index: bundle["counts"].numpy().put(index, 1), range(2))
    assert bundle["counts"].numpy().tolist() == [1, 1]


def test_a_bundle_of_several_clients_tensors_shares_them_all(client):
    with Daemon() as other:
        clients = {"own": client, "second": tensord.connect(), "elsewhere": tensord.connect(other.socket)}
        bundle = tensord.Bundle({key: owner.zeros(1) for key, owner in clients.items()}, {"step": "1"})
        received = pickle.loads(ForkingPickler.dumps(bundle))
        for t in received.values():
            workers.mark(t)
        assert ([t.numpy()[0] for t in bundle.values()], received.meta) == ([1, 1, 1], bundle.meta)


def test_a_torch_tensor_given_to_a_process_stays_in_the_pool(client):
    t = client.zeros((2, 3))
    v = t.torch()
    with child(workers.mark, v[:, 1], method="spawn") as process:
        finish(process)
    v[0, 0] = 2
    assert t.numpy().tolist() == [[2, 1, 0], [0, 1, 0]]
    del t, v, process
    eventually(lambda: used_bytes(client) == 0)


@pytest.mark.parametrize("export", ["from_numpy(t.numpy())", "frombuffer(t, dtype=torch.float32)"])
def test_an_export_that_torch_takes_is_shared_without_a_call_of_torch(daemon, export):
    program = f"""
        import pickle, tensord, torch
        from multiprocessing.reduction import ForkingPickler
        t = tensord.connect().zeros(1)
        pickle.loads(ForkingPickler.dumps(torch.{export})).add_(1)
        print(t.numpy())
    """
    assert run_python(program) == "[1.]\n"


def test_torchs_other_tensors_travel_as_torch_has_them_travel(client):
    client.put("name", np.zeros(1 << 18, "float32"))
    client.zeros(1).torch()
    for private in (torch.zeros(2), client.get("name").torch()):
        private[0] = 7
        assert pickle.loads(ForkingPickler.dumps(private))[0] == 7
        assert private.is_shared()
    assert not client.get("name").numpy().any()


def saved_by(dump, load):
    def copied(value):
        file = io.BytesIO()
        dump(value, file)
        file.seek(0)
        return load(file)

    return copied


COPIES = [copy.deepcopy, *(saved_by(library.dump, library.load) for library in (pickle, cloudpickle, dill, joblib))]


@pytest.mark.parametrize("copied", [*COPIES, saved_by(torch.save, lambda file: torch.load(file, weights_only=False))])
def test_a_pickle_that_is_kept_is_a_copy(client, copied):
    t = client.zeros(2)
    for value in (t, t.torch()):
        assert workers.mark(copied(value)).numpy().tolist() == [1, 1]
    assert not t.numpy().any()
