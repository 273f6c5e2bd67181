"""A released C or C++ struct gains no field, not even in its padding, where an old program leaves garbage."""

import shutil
from pathlib import Path

import pytest
from layouts import as_lines, breaks, layouts_in
from support import assert_listed


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    return layouts_in(release.prefix / "include", tmp_path_factory.mktemp("released"))


def test_released_structs_and_constants_are_as_they_were(released, today, tmp_path):
    assert breaks(released, layouts_in(today.prefix / "include", tmp_path)) == []


def test_the_structs_and_constants_are_exactly_those_that_are_listed(today, tmp_path):
    """This needs no commit in releases.txt, so it holds from the day of a release."""
    assert_listed(as_lines(layouts_in(today.prefix / "include", tmp_path)), Path(__file__).with_name("layouts.txt"))


def test_changes_that_keep_every_size_are_found_and_new_types_are_allowed(released, release, tmp_path):
    include = shutil.copytree(release.prefix / "include", tmp_path / "include")
    for header, text, changed in [
        ("tensord.h", "bool until_closed;", "bool until_closed, added;"),
        ("tensord.h", "TENSORD_CHANGED = 11", "TENSORD_ADDED = 11, TENSORD_CHANGED"),
        ("tensord.h", "typedef int32_t tensord_policy;", "typedef int16_t tensord_policy;"),
        ("options.hpp", "bool reload = false;", "bool reload = false, added = false;"),
        ("options.hpp", "std::uint32_t claims", "float claims"),
        (
            "options.hpp",
            "enum class IfDifferent { error, keep, replace",
            "enum class IfDifferent { error, keep, replace, x",
        ),
        ("guard.hpp", "bool torn = false;", "bool torn = false, added = false;"),
        ("info.hpp", "struct PoolInfo {", "struct Added { int field; }; struct PoolInfo {"),
    ]:
        path = include / "tensord" / header
        path.write_text(path.read_text().replace(text, changed))
    assert sorted(breaks(released, layouts_in(include, tmp_path))) == [
        "TENSORD_CHANGED is no longer 11",
        "tensord::Guard::State has gained added (bool, size 1) at 51",
        "tensord::LoadOptions has gained added (bool, size 1) at 5",
        "tensord::ShareOptions has gained claims (float, size 4) at 8",
        "tensord::ShareOptions has lost claims (uint32_t, size 4) at 8",
        "tensord_end_info has gained policy (tensord_policy, size 2) at 48",
        "tensord_end_info has lost policy (tensord_policy, size 4) at 48",
        "tensord_receiver_options has gained added (bool, size 1) at 17",
        "tensord_receiver_options has gained policy (tensord_policy, size 2) at 8",
        "tensord_receiver_options has lost policy (tensord_policy, size 4) at 8",
    ]
