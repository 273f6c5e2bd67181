"""Each new feature is agreed in Hello, so that an older daemon never ignores it."""

import pytest
from features import FEATURES, Feature
from schema import Schema
from service import Service

import tensord


def schema_breaks(released, later, features):
    found = [f"{name} has changed" for name, field in released.fields.items() if later.fields.get(name) != field]
    listed = {field for feature in features for field in feature.fields}
    added = {name for name in later.fields.keys() - released.fields.keys() if name.split(".")[0] in released.messages}
    return found + [f"{name} belongs to no feature in features.py" for name in sorted(added - listed)]


def is_refused(use, service):
    with tensord.connect(service.socket) as client:
        try:
            use(client)
        except tensord.Unsupported:
            return True
    return False


def feature_breaks(features, release, today):
    found, schema, released_fields = [], Schema(today.source), Schema(release.source).fields
    with Service(release) as old, Service(today) as new:
        offered = [feature.name for feature in features] + ["from a later client"]
        known_then, known_now = (schema.agreed_features(service.socket, offered) for service in (old, new))
        if "from a later client" in known_now:
            found.append("today's daemon agrees to a feature that it does not know")
        for feature in features:
            is_new = feature.name not in known_then
            problems = {
                "today's daemon does not agree to it": feature.name not in known_now,
                "it has no use to try": not feature.uses and not feature.fallbacks,
                "it has grown since its release": not is_new and not released_fields.keys() >= set(feature.fields),
                "today's daemon refuses it": any(is_refused(use, new) for use in [*feature.uses, *feature.fallbacks]),
                "the released daemon ignores it": is_new and not all(is_refused(use, old) for use in feature.uses),
                "it does not fall back on the released daemon": any(is_refused(use, old) for use in feature.fallbacks),
            }
            found += [f"{feature.name}: {problem}" for problem, holds in problems.items() if holds]
    return found


def test_released_fields_are_as_they_were_and_each_new_one_belongs_to_a_feature(release, today):
    assert schema_breaks(Schema(release.source), Schema(today.source), FEATURES) == []


def test_each_feature_is_agreed_in_hello_and_is_unsupported_or_falls_back_before_its_release(release, today):
    assert feature_breaks(FEATURES, release, today) == []


def test_todays_client_offers_the_features_that_are_listed(today):
    """One that only gives an old field a new meaning does not show in the schema."""
    assert Schema(today.source).offered_features() == {feature.name for feature in FEATURES}


@pytest.mark.parametrize(
    ("text", "changed", "found"),
    [
        ("message Put {", "message Put { bool added = 99;", "Put.added belongs to no feature in features.py"),
        ("oneof call {", "oneof call { Done added = 99;", "Request.added belongs to no feature in features.py"),
        ("uint32 spares = 4;", "uint32 spares = 99;", "Allocate.spares has changed"),
    ],
)
def test_a_change_of_the_protocol_is_found(release, tmp_path, text, changed, found):
    (tmp_path / "proto").mkdir()
    original = (release.source / "proto/tensord.proto").read_text()
    (tmp_path / "proto/tensord.proto").write_text(original.replace(text, changed))
    assert schema_breaks(Schema(release.source), Schema(tmp_path), []) == [found]


def test_a_feature_that_is_only_listed_is_found(release, today):
    def put(client):
        client.put("name", b"value")

    def refuse(client):
        client.empty(1, "uint8", memory="dma")

    features = [
        Feature("ignored", uses=[put]),
        Feature("falls back", fallbacks=[put]),
        Feature("refused", fallbacks=[refuse]),
        Feature("untried"),
    ]
    found = feature_breaks(features, release, today)
    unknown = [f"{feature.name}: today's daemon does not agree to it" for feature in features]
    assert set(found) ^ set(unknown) == {
        "ignored: the released daemon ignores it",
        "refused: today's daemon refuses it",
        "refused: it does not fall back on the released daemon",
        "untried: it has no use to try",
    }
