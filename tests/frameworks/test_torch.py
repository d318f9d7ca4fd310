"""`to_torch()` in one trainer, with and without a DataLoader's workers."""

import io
import json
import os
import pickle
import resource
import traceback
from contextlib import contextmanager
from itertools import chain, islice, pairwise

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory
from torchdata.stateful_dataloader import StatefulDataLoader

import headrace
from tests.docs import examples
from tests.readers.encoded import OPTIONS, expected_trips, weighted_rows
from tests.training.trips import array, record, trip

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")

ROWS = 600
BATCHES = 19  # Of 32 rows, so that neither two nor three workers get equally many.


def shuffled(trips, **options):
    return headrace.read_shards(
        trips.path, **{"features": "id", "batch_size": 32, "shuffle": True, "seed": 1} | options
    )


def live(trips, **options):
    return headrace.read_kafka(trips.config, trips.topic, features="id", batch_size=32, **options)


def loader(batches, workers=0, kind=DataLoader, **options):
    return kind(batches.to_torch(), batch_size=None, num_workers=workers, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def epochs(batches, count):
    """Workers take turns, so only the batches are the same as in a plain loop, and not their order."""
    return [sorted(ids(batches)) for _ in range(count)]


def nested(value):
    if not isinstance(value, tuple):
        return value.tolist()
    values = nested(value.values)
    return [values[start:end] for start, end in pairwise([*value.offsets.tolist(), len(values)])]


@contextmanager
def refused(text):
    """A loader that is left to the garbage collector waits five seconds for each worker."""
    with pytest.raises(headrace.HeadraceError, match=text) as raised:
        yield
    traceback.clear_frames(raised.tb)


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_hold_what_was_sent(fleet, workers):
    batches = list(loader(headrace.read_shards(fleet.path, label="stops.waits", batch_size=64), workers))
    found = {}
    for features, label in batches:
        columns = map(
            nested, [features[name] for name in ("id", "car", "jd", "tyres", "stops.name")] + [label]
        )
        found |= {id: rest for id, *rest in zip(*columns, strict=True)}
    assert found == {
        each["id"]: [
            each["car"].encode(),
            each["jd"],
            each["tyres"] or [0, 0],
            [stop["name"] for stop in each["stops"]],
            [[wait or 0 for wait in stop["waits"]] for stop in each["stops"]],
        ]
        for each in map(trip, range(ROWS))
    }
    features, _ = batches[0]
    assert (type(batches[0]), type(features)) == (list, dict)
    types = [features[name].dtype for name in ("id", "jd", "engine.rpm", "gear-present", "car")]
    assert types == [torch.int64, torch.float64, torch.float32, torch.bool, object]


@pytest.mark.parametrize("workers", [0, 2])
def test_encoded_features_and_weights_are_tensors(fleet, workers):
    batches = list(loader(fleet.batches(**OPTIONS), workers))
    assert weighted_rows(batches, nested) == expected_trips()
    features, _, weight = batches[0]
    assert (features["car"].dtype, weight.dtype) == (torch.int64, torch.float32)


def test_embedding_bag_takes_a_ragged_feature(fleet):
    (features,) = loader(headrace.read_shards(fleet.path, features=["id", "stops.waits"], batch_size=ROWS))
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(float(ROWS))[:, None], mode="sum")
    stops = [stop for id in features["id"].tolist() for stop in trip(id)["stops"]]
    assert bag(*features["stops.waits"].values).ravel().tolist() == [
        sum(filter(None, each["waits"])) for each in stops
    ]


def test_pinning_reaches_every_tensor(fleet, monkeypatch):
    """Real pinning needs a GPU, so this one marks each tensor by making it a half."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.half())
    batch = next(iter(loader(headrace.read_shards(fleet.path, label="id"), 1)))
    features, label = pin_memory(batch)
    waits = features["stops.waits"]
    assert {each.dtype for each in (label, features["jd"], waits.offsets, *waits.values)} == {torch.half}
    assert features["car"].tolist() == batch[0]["car"].tolist()


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (3, {"multiprocessing_context": "fork"}),
        (2, {"multiprocessing_context": "fork", "persistent_workers": True}),
        (2, {"multiprocessing_context": "spawn"}),
        (2, {"multiprocessing_context": "spawn", "persistent_workers": True}),
    ],
)
def test_each_loop_is_the_next_epoch(fleet, workers, options):
    _, second, third = epochs(shuffled(fleet), 3)
    assert second != third and sorted(id for batch in second for id in batch) == list(range(ROWS))
    batches = loader(shuffled(fleet), workers, **options)
    assert isinstance(batches.dataset, IterableDataset) and len(batches) == BATCHES
    next(iter(batches))
    assert epochs(batches, 1) == [second]
    if options != {"multiprocessing_context": "spawn"}:  # Each of its loops takes seconds.
        assert epochs(batches, 1) == [third]


def test_loops_are_counted_across_loaders_that_draw_the_same_seed(fleet):
    batches, found = shuffled(fleet), []
    persistent = loader(batches, 2, persistent_workers=True)
    for each in (persistent, *(loader(batches, workers) for workers in (3, 1, 3, 3, 0, 2)), persistent):
        torch.manual_seed(0)
        found += epochs(each, 1)
    assert found == epochs(shuffled(fleet), 8)


def test_loops_that_overlap_are_each_a_whole_epoch(fleet):
    batches = loader(shuffled(fleet), 2)
    first, second = iter(batches), iter(batches)
    assert sorted([sorted(ids(first)), sorted(ids(second))]) == sorted(epochs(shuffled(fleet), 2))


def test_a_pickled_dataset_goes_its_own_way(fleet):
    dataset = shuffled(fleet).to_torch()
    copies = [dataset, pickle.loads(pickle.dumps(dataset))]
    assert [epochs(DataLoader(each, None, num_workers=1), 1) for each in copies] == [
        epochs(shuffled(fleet), 1)
    ] * 2


@pytest.mark.parametrize(("workers", "label"), [(0, None), (0, "jd"), (1, "jd")])
def test_a_loader_that_would_batch_again_is_refused(fleet, workers, label):
    with refused("needs batch_size=None"):
        next(iter(DataLoader(shuffled(fleet, label=label).to_torch(), num_workers=workers)))


def with_more(features):
    return features.update(half=features["id"].bfloat16(), large=torch.ones(10**6), note="text") or features


def test_a_collate_fn_gets_tensors_and_may_add_anything(fleet):
    (features,) = loader(shuffled(fleet, batch_size=ROWS), 1, collate_fn=with_more, persistent_workers=True)
    assert features["half"].equal(features["id"].bfloat16()) and features["note"] == "text"
    assert features["large"].is_shared() and features["large"].sum() == 10**6


def test_wide_batches_need_no_file_descriptors(trips):
    names = [f"f{number}" for number in range(300)]
    trips.settings["features"] = {}
    trips.use_schema(record("Wide", **dict.fromkeys(names, "long"), items=array("long")))
    trips.send(range(40), lambda id: dict.fromkeys(names, id) | {"items": [id]}).ingest()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 100, limits[1]))  # noqa: PTH208
    try:
        batches = list(loader(headrace.read_shards(trips.path, batch_size=4, label="items"), 2, timeout=60))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(id for features, _ in batches for id in features["f299"].tolist()) == list(range(40))
    assert not any(each.is_shared() for features, label in batches for each in (*features.values(), *label))


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_forked_workers_read_an_object_store_that_the_trainer_has_used(trips, s3):
    url = s3.new_url()
    trips.send(range(100)).ingest(path=url, options=s3.options, roll={"records": 20})
    trips.path = f"{url}/{trips.topic}"
    batches = shuffled(trips, options=s3.options)
    found = epochs(batches, 1) + epochs(loader(batches, 2, multiprocessing_context="fork", timeout=20), 2)
    assert found + epochs(loader(batches), 1) == epochs(shuffled(trips, options=s3.options), 4)


@pytest.mark.parametrize("is_loaded_first", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_saved_without_workers_resumes(fleet, workers, is_loaded_first):
    batches = shuffled(fleet, seed=None)
    first_run = loader(batches)
    ids(first_run)
    loop = iter(first_run)
    ids(islice(loop, 5))
    state = json.loads(json.dumps(batches.state_dict()))
    expected = [sorted(ids(loop)), *epochs(first_run, 1)]

    batches = shuffled(fleet, seed=None)
    if is_loaded_first:
        batches.load_state_dict(state)
    second_run = loader(batches, workers)
    if not is_loaded_first:
        batches.load_state_dict(state)
    assert epochs(second_run, 2) == expected and len(expected[0]) == BATCHES - 5


@pytest.mark.parametrize("persistent", [False, True])
def test_no_stale_state_is_given_after_workers_and_a_loaded_one_reaches_them(fleet, persistent):
    batches = shuffled(fleet)
    with_workers = loader(batches, 2, persistent_workers=persistent)
    start = batches.state_dict()
    first_time = epochs(with_workers, 2)
    with refused(r"workers have read.*StatefulDataLoader"):
        batches.state_dict()
    batches.load_state_dict(start)
    assert batches.state_dict() == start
    assert epochs(with_workers, 2) == first_time
    ids(loader(batches))
    assert batches.state_dict()["position"]["epoch"] == 3


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (3, False), (2, True)])
def test_a_stateful_loader_resumes_anywhere(trips, workers, persistent):
    """Each run draws a seed of its own, and finds more shards. The state overrides both."""

    def new_loader():
        return loader(shuffled(trips, seed=None), workers, StatefulDataLoader, persistent_workers=persistent)

    trips.send(range(224)).ingest(roll={"records": 20})
    first_run, batches, states = new_loader(), [], []
    ids(first_run)
    for batch in first_run:
        batches += ids([batch])
        states.append(saved(first_run.state_dict()))
    between_epochs = saved(first_run.state_dict())
    later = [ids(first_run), ids(first_run)]
    trips.send(range(224, 300)).ingest()

    for taken in (1, 6, 7):  # After 6, some workers have ended and one has not.
        resumed = new_loader()
        resumed.load_state_dict(states[taken - 1])
        assert [ids(resumed), ids(resumed)] == [batches[taken:], later[0]]
        assert len(resumed) == 7
    resumed = new_loader()
    resumed.load_state_dict(between_epochs)
    assert [ids(resumed), ids(resumed)] == later


@pytest.mark.parametrize(("reader", "before", "after"), [(shuffled, 2, 1), (shuffled, 1, 2), (live, 2, 3)])
def test_a_state_from_another_number_of_workers_is_refused(fleet, reader, before, after):
    first_run = loader(reader(fleet), before, StatefulDataLoader)
    next(iter(first_run))
    resumed = loader(reader(fleet), after, StatefulDataLoader)
    resumed.load_state_dict(first_run.state_dict())
    with refused(f"num_workers={before}, and this reader has {after}"):
        iter(resumed)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_range_of_a_topic_gives_each_row_once_and_resumes(trips, workers, persistent):
    def new_loader():
        return loader(live(trips), workers, StatefulDataLoader, persistent_workers=persistent)

    epoch = ids(live(trips.send(range(100))))
    first_run = new_loader()
    assert ids(first_run) == epoch and ids(islice(first_run, 2)) == epoch[:2]
    state = saved(first_run.state_dict())
    trips.send(range(100, 150))
    resumed = new_loader()
    resumed.load_state_dict(state)
    assert [ids(resumed), ids(resumed)] == [epoch[2:], epoch]
    with pytest.raises(TypeError, match="read_kafka have no len"):
        len(resumed)


def test_a_stream_goes_on_after_a_break_and_from_a_state(trips):
    first_run = loader(live(trips.send(range(128)), stop=None), 0, StatefulDataLoader)
    found = ids(islice(first_run, 1)) + ids(islice(first_run, 1))
    resumed = loader(live(trips, stop=None), 0, StatefulDataLoader)
    resumed.load_state_dict(saved(first_run.state_dict()))
    assert sorted(chain(*found, *ids(islice(resumed, 2)))) == list(range(128))


def test_a_stream_is_refused_in_a_worker(fleet):
    with refused(r"a stream cannot .* num_workers=0"):
        next(iter(loader(live(fleet, stop=None), 1)))


def test_the_manuals_examples(project, capsys):
    """The last two, for several ranks and for JAX, have tests of their own."""
    exec("\n".join(examples("docs/pytorch.md", "python")[:-2]), {})
    assert capsys.readouterr().out == "".join(examples("docs/pytorch.md", "output")[:-1])
