"""Every public name. Once released it has to keep working, so adding one here is a decision."""

import dataclasses
import importlib
import inspect
import io
import pkgutil
from importlib.util import find_spec

import fsspec
import pytest

import warmfs
from tests.stores import stores  # noqa: F401
from warmfs.cli._main import commands
from warmfs.front._fsspec.attributes import Missing

MODULES = {
    "warmfs": """
        FileChangedError Prefetch Settings Stats cache clear_cache configure errors export_metrics
        filesystem iter_files open plugins prefetch register shared_usage stats unregister wrap
        local_path
    """,
    "warmfs.cache": "FetchState RamFileBlockCache StatCache",
    "warmfs.checkpoint": """
        Checkpoint CheckpointError Tensor latest_checkpoint list_variables load open
        iter_tensors load_into save save_async
    """,
    "warmfs.cli": "main",
    "warmfs.errors": """
        ChecksumError DeleteError FileChangedError PluginError TransientError UnsupportedError
        WriteDeniedError
    """,
    "warmfs.filesystems": "",
    "warmfs.filesystems.azure": "plugin",
    "warmfs.filesystems.gcs": "plugin",
    "warmfs.filesystems.hf": "plugin",
    "warmfs.filesystems.http": "Downloader plugin",
    "warmfs.filesystems.posix": "plugin",
    "warmfs.filesystems.s3": "plugin",
    "warmfs.front": "WarmFileSystem",
    "warmfs.gfile": """
        FileStatistics GFile copy errors exists get_registered_schemes glob isdir join listdir
        makedirs mkdir remove rename rmtree stat walk
    """,
    "warmfs.gfile.errors": """
        AbortedError AlreadyExistsError CancelledError DataLossError DeadlineExceededError
        FailedPreconditionError InternalError InvalidArgumentError NotFoundError OpError
        OutOfRangeError PermissionDeniedError ResourceExhaustedError UnauthenticatedError
        UnavailableError UnimplementedError UnknownError
    """,
    "warmfs.plugins": """
        Backend Capability Checksum FileStat ListRequest Page Plugin PluginMetadata PluginStatus
        ReadRequest Retry Sink WriteRequest Writer abi describe register schemes unregister
    """,
    "warmfs.plugins.abi": "CURRENT PluginMetadata Version Versions",
    "warmfs.plugins.toolkit": """
        Part PartWriter RenewingToken Response Transport Upload repeat shielded
    """,
    "warmfs.testing": "BackendConformance Fault GCSServer Link",
    "warmfs.testing.conformance": "",
    "warmfs.torch": "FileDataset HostSampler ShardDataset StorageReader StorageWriter prefetching",
    "warmfs.transformers": "from_pretrained save_pretrained",
}

CLASSES = {
    "Prefetch": "bytes_cached cancel done wait",
    "Settings": """
        block_size eviction max_bytes max_staleness shared shared_dir stat_max_age stat_max_entries
        append_delay publish_unclosed
    """,
    "Stats": """
        as_dict backends bytes_fetched bytes_served bytes_written cached_bytes checksum_failures
        evictions fetched_per_served hedges hit_rate hits max_bytes misses read_ahead_bytes
        read_ahead_wasted_bytes requests retries stat_hits stat_misses transport wait_seconds waits
        diagnosis http_requests list_wait_seconds opens other_processes processes read_wait_seconds
        serial_wait_seconds serial_waits throttles write_wait_seconds
    """,
    "FetchState": "CREATED ERROR FETCHING FINISHED",
    "RamFileBlockCache": """
        cache_size flush prune read remove_file state validate_and_update_file_signature
    """,
    "StatCache": "clear delete insert lookup lookup_or_compute",
    "Checkpoint": """
        format get_tensor get_variable_to_dtype_map get_variable_to_shape_map has_tensor load
        metadata verify
    """,
    "Tensor": "read",
    "WarmFileSystem": """
        asynchronous buckets connect getxattr loop map_region merge metadata mv_file open_async
        setxattr setxattrs split_path url version version_aware
    """,
    "FileStatistics": "is_directory length mtime_nsec",
    "GFile": """
        close closed fileno flush mode name next read readline readlines seek seekable size tell
        write
    """,
    "Backend": """
        capabilities copy delete delete_many endpoint identity list make_directory map_region
        normalize open_writer read remove_directory rename retry root set_metadata sign
        split_revision stat writer_class
        options_from_url refresh
    """,
    "Capability": """
        APPEND CONDITIONAL_WRITE COPY DELETE_MANY DIRECTORIES LOCAL MARKERS MEMORY_REGION METADATA
        NONE RECURSIVE_LIST RENAME REVISIONS SIGN WRITE
        BUCKETS CANCELLABLE NO_LISTING SNAPSHOT URLS
    """,
    "Checksum": "algorithm value",
    "FileStat": "checksum details is_dir is_link mtime_ns partial path size version",
    "ListRequest": "limit path prefix recursive token",
    "Page": "entries next_token",
    "Plugin": "metadata schemes versions",
    "PluginMetadata": "author bug_reports name version",
    "PluginStatus": "capabilities error metadata schemes source versions",
    "ReadRequest": "fresh_connection path revision start stop version",
    "Retry": "call clock deadline on_retry sleep",
    "Sink": "begin wanted write",
    "WriteRequest": "if_version mode options path",
    "Writer": "abort commit write",
    "Downloader": "read stat",
    "Part": "crc number offset pieces size",
    "PartWriter": "abort commit write",
    "RenewingToken": "get replace",
    "Response": "body date error headers ok retry_after status transient",
    "Transport": "read request stream",
    "Upload": "begin cancel complete put put_part",
    "Version": "abi api",
    "Versions": "filesystem memory_region reader writer",
    "BackendConformance": "limits put_file scratch storage_options url",
    "Fault": """
        before code cut_after every fired flip_bit hang hang_after ignore_range kind lose_reply name
        page_size probability reset rewrite_step seed short_308 skip status times when wrong_range
    """,
    "GCSServer": """
        bytes_sent clear_faults clear_log close create_bucket delete expire_tokens folders get grant
        inject names open_uploads put requests stat
    """,
    "Link": "connection_rate latency total_rate",
    "FileDataset": "urls",
    "HostSampler": "load_state_dict state_dict",
    "ShardDataset": "load_state_dict set_epoch state_dict urls",
    "WriteFile": "autocommit commit discard fs full_name loc mode name path",
    "ReadFile": """
        blocksize details fs full_name info loc mode name path peek pread readall size version
        readuntil
    """,
}

# What gs:// and s3:// add to the filesystem and the files of every scheme, for gcsfs and s3fs.
SCHEMES = {
    "gs": """
        base batch_size batch_url_base cache_timeout client close_session consistency credentials
        default_block_size default_cache_type default_location disable_throttling
        invalidate_storage_layout_cache make_bucket_requester_pays on_google project rcu_rapid_write
        requester_pays requests_timeout retries scopes session_kwargs timeout
    """,
    "gs wb": """
        acl blocksize bucket consistency content_type fixed_key_metadata gcsfs generation
        if_generation_match key kms_key_name metadata url
    """,
    "gs rb": "bucket content_type fixed_key_metadata gcsfs generation key metadata url",
    "s3": """
        abort_mpu anon batch_size cache_regions call_s3 chmod clear_multipart_uploads client
        client_kwargs close_session config_kwargs connect_timeout default_block_size
        default_cache_type default_fill_cache disable_throttling endpoint_url fixed_upload_size
        get_tags invalidate_region_cache is_bucket_versioned key kwargs list_multipart_uploads
        local_expiry_check make_bucket_versioned max_concurrency object_version_info put_tags
        read_timeout req_kw requester_pays retries s3_additional_kwargs secret session set_session
        token use_ssl
    """,
    "s3 wb": """
        acl blocksize bucket content_type getxattr key kwargs metadata s3 s3_additional_kwargs url
        version_id
    """,
    "s3 rb": "bucket getxattr key metadata s3 setxattr url version_id",
}

COMMANDS = {
    "warmfs": "--debug --plugin --version",
    "warmfs ls": "--human-readable --json --long --option --recursive -R -h -l -o -r",
    "warmfs du": "--human-readable --json --max-depth --option --summarize -d -h -o -s",
    "warmfs stat": "--json --option -o",
    "warmfs stats": "--interval --json --watch -n -w",
    "warmfs cat": "--option --range -o",
    "warmfs cp": """
        --follow-links --json --no-clobber --option --recursive --target-option -L -O -R -n -o -r
    """,
    "warmfs sync": """
        --delete --dry-run --exclude --follow-links --json --option --size-only --target-option
        -L -O -o
    """,
    "warmfs mv": "--json --option --recursive --target-option -O -R -o -r",
    "warmfs rm": "--dry-run --force --json --option --recursive -R -f -o -r",
    "warmfs warm": "--json --max-bytes --option --shared-dir -o",
    "warmfs cache": "",
    "warmfs cache size": "--json --shared-dir",
    "warmfs cache clear": "--json --shared-dir",
    "warmfs checkpoint": "--json --match --option --variant --verify -o",
    "warmfs plugins": "--json",
    "warmfs bench": "--baseline --json --limit --option -o",
    "warmfs demo": "--size",
    "warmfs check": "--json --option -o",
    "warmfs serve": "--bucket --cloud --connection-rate --json --latency --port --total-rate",
}

# Where pickles and `to_json` have ever looked for something.
PICKLED = {
    "warmfs._settings": "Settings",
    "warmfs._stats": "Stats",
    "warmfs._util.urls": "SecretPath",
    "warmfs.front._hints": "Prefetch iter_files prefetch",
    "warmfs.front._otel": "export_metrics",
    "warmfs.front._reader": "_reopen",
    "warmfs.front._registration": "register unregister",
    "warmfs.front._runtime": "clear_cache configure shared_usage",
    "warmfs.front._schemes": """
        GCSTakeover S3Takeover WarmGCSFileSystem WarmLocalFileSystem WarmS3FileSystem filesystem
        open
    """,
    "warmfs.front._upath": "WarmBucketPath WarmLocalPath",
    "warmfs.front._wrap": "WrappedFileSystem wrap",
    "warmfs.gfile._queries": "FileStatistics",
    "warmfs.plugins._backend": "FileStat",
}

# Without torch, as under `make test`, these cannot be looked at.
NEEDS_TORCH = [] if find_spec("torch") else ["warmfs.torch", *MODULES["warmfs.torch"].split()]


def words(table):
    return {name: set(text.split()) for name, text in table.items() if name not in NEEDS_TORCH}


def public(thing):
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    names = [*dir(thing), *getattr(thing, "__members__", ()), *(field.name for field in fields)]
    return {name for name in names if name[0] != "_"}


def exports():
    names = [found.name for found in pkgutil.walk_packages(warmfs.__path__, "warmfs.")]
    names = [name for name in names if name not in NEEDS_TORCH]
    modules = [importlib.import_module(name) for name in ["warmfs", *names] if "._" not in name]
    return {module.__name__: set(getattr(module, "__all__", ())) for module in modules}


def members(folder):
    """What each exported class, filesystem and file adds to the foreign classes that it extends."""
    found = {}
    for module, names in exports().items():
        for name in sorted(names):
            cls = getattr(importlib.import_module(module), name)
            if inspect.isclass(cls) and not module.endswith("gfile.errors"):
                foreign = [base for base in cls.__mro__ if not base.__module__.startswith("warmfs")]
                own = public(cls).difference(*map(public, foreign))
                found[name] = {each for each in own if not each.startswith("test_")}
    fs = warmfs.filesystem("file")
    found["WarmFileSystem"] = public(fs) - public(fsspec.AbstractFileSystem())
    for mode in ("wb", "rb"):
        with fs.open(folder / "file", mode) as file:
            found[type(file).__name__] = public(file) - public(io.BufferedIOBase)
    return {name: names for name, names in found.items() if names}


def missing(fs):
    """The names that exist only to say what to use in their place."""
    return {name for name in dir(fs) if isinstance(getattr(type(fs), name, None), Missing)}


def flags(name, command):
    found = {name: {flag for param in command.params for flag in param.opts if flag[0] == "-"}}
    for inner, subcommand in getattr(command, "commands", {}).items():
        found |= flags(f"{name} {inner}", subcommand)
    return found


@pytest.mark.slow
def test_modules():
    assert exports() == words(MODULES)


@pytest.mark.slow
def test_classes(tmp_path):
    assert members(tmp_path) == words(CLASSES)


def test_schemes(stores):  # noqa: F811
    found = {}
    for scheme in ("file", "gs", "s3"):
        store = stores(scheme)
        found[scheme] = {name for name in public(store.fs) if name not in missing(store.fs)}
        for mode in ("wb", "rb"):
            with store.fs.open(store / "file", mode) as file:
                found[f"{scheme} {mode}"] = public(file)
    added = {name: found[name] - found["file" + name[2:]] for name in SCHEMES}
    assert added == words(SCHEMES)


def test_commands():
    assert flags("warmfs", commands) == words(COMMANDS)


@pytest.mark.parametrize("module", PICKLED)
def test_what_old_pickles_name(module):
    if module.endswith("_upath"):
        pytest.importorskip("upath")
    assert words(PICKLED)[module] <= vars(importlib.import_module(module)).keys()
