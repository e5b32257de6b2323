"""TensorFlow's protobuf messages, with just the fields that a reader needs.

They are built at run time, in a pool of their own: generated code would tie warmfs to one range of
protobuf releases, and the default pool would clash with TensorFlow's if both were imported.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# Each field is its number and its type; "*" marks a repeated one.
_MESSAGES = {
    "Version": {"min_consumer": (2, "int32"), "bad_consumers": (3, "*int32")},
    "Header": {"num_shards": (1, "int32"), "endianness": (2, "int32"), "version": (3, "Version")},
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, "*Dim"), "unknown_rank": (3, "bool")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "Slice": {"extent": (1, "*Extent")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
        "slices": (7, "*Slice"),
    },
    "State": {
        "model_checkpoint_path": (1, "bytes"),
        "all_model_checkpoint_paths": (2, "*bytes"),
        "all_model_checkpoint_timestamps": (3, "*double"),
        "last_preserved_timestamp": (4, "double"),
    },
}


def _build() -> dict[str, Any]:
    # proto2 has proto3's wire format, and tells an absent length from a length of 0.
    file = descriptor_pb2.FileDescriptorProto(name="bundle.proto", package="tf", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spec) in fields.items():
            kind = spec.lstrip("*")
            label = _Field.LABEL_OPTIONAL if kind == spec else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".tf.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tf.{name}"))
        for name in _MESSAGES
    }


_CLASSES = _build()
HeaderMessage = _CLASSES["Header"]
EntryMessage = _CLASSES["Entry"]
StateMessage = _CLASSES["State"]
