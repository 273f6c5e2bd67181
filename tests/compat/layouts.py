"""The layouts of the public C and C++ types, as the compiler describes them in its debugging information."""

import re
import subprocess

from elftools.elf.elffile import ELFFile

STRUCTS = {"DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type"}
FIELDS = {"DW_TAG_member", "DW_TAG_inheritance"}
PLACE = ("data_member_location", "data_bit_offset", "bit_size")


def attribute(entry, name):
    found = entry.attributes.get(f"DW_AT_{name}")
    return found and (found.value.decode() if isinstance(found.value, bytes) else found.value)


def type_of(entry):
    if "DW_AT_type" not in entry.attributes:
        return "void"
    named = entry.get_DIE_from_attribute("DW_AT_type")
    if name := attribute(named, "name"):
        return name
    # An array's length, or a function's parameters.
    details = [attribute(child, "upper_bound") or type_of(child) for child in named.iter_children()]
    return f"{named.tag.removeprefix('DW_TAG_')}{details or ''} of {type_of(named)}"


def size_of(entry):
    """An enumeration or an alias could grow into padding under its old name. For an array it is one element's."""
    while "DW_AT_byte_size" not in entry.attributes and "DW_AT_type" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
    return attribute(entry, "byte_size")


def describe(scope, path, structs, constants):
    for entry in scope.iter_children():
        own_name = attribute(entry, "name") or ""
        name = f"{path}::{own_name}" if path else own_name
        if entry.tag == "DW_TAG_enumeration_type":
            for constant in entry.iter_children():
                constants[f"{name}::{attribute(constant, 'name')}".lstrip(":")] = attribute(constant, "const_value")
        elif not name.startswith("tensord"):
            continue
        elif entry.tag == "DW_TAG_namespace":
            describe(entry, name, structs, constants)
        elif entry.tag in STRUCTS and not attribute(entry, "declaration"):
            structs[name] = {f"a size of {attribute(entry, 'byte_size')}"} | {
                f"{attribute(field, 'name') or 'a base'} ({type_of(field)}, size {size_of(field)}) at "
                + ":".join(str(place) for name in PLACE if (place := attribute(field, name)) is not None)
                for field in entry.iter_children()
                if field.tag in FIELDS and not attribute(field, "declaration")
            }
            describe(entry, name, structs, constants)


def layouts_in(include, folder):
    """Each struct's size and fields, and each enumerator's value, from all headers below `include`."""
    headers = sorted((include / "tensord").iterdir())
    (folder / "all.cpp").write_text("".join(f"#include <tensord/{header.name}>\n" for header in headers))
    flags = ["-std=c++20", "-g", "-fno-eliminate-unused-debug-types", "-femit-class-debug-always", "-shared", "-fPIC"]
    subprocess.run(["g++", *flags, f"-I{include}", "all.cpp", "-o", "all.so"], cwd=folder, check=True)
    structs, constants = {}, {}
    with (folder / "all.so").open("rb") as file:
        for unit in ELFFile(file).get_dwarf_info().iter_CUs():
            describe(unit.get_top_DIE(), "", structs, constants)
    return structs, {name: value for name, value in constants.items() if name.lower().startswith("tensord")}


def as_lines(layouts):
    """Without the names of types, which differ from one compiler to the next."""
    structs, constants = layouts
    lines = {f"{name} is {value}" for name, value in constants.items()}
    for name, fields in structs.items():
        lines |= {f"{name} has " + re.sub(r"\(.*, (size \w+)\)", r"of \1", field) for field in fields}
    return lines


def breaks(released, later):
    """What a program that was compiled with the first layouts would get wrong with the second."""
    (old_structs, old_constants), (structs, constants) = released, later
    found = [f"{name} is no longer {value}" for name, value in old_constants.items() if constants.get(name) != value]
    for name, fields in old_structs.items():
        found += [f"{name} has gained {field}" for field in sorted(structs.get(name, set()) - fields)]
        found += [f"{name} has lost {field}" for field in sorted(fields - structs.get(name, set()))]
    return found
