from forerun.cli.output import print_result
from forerun.cluster.description import Cluster, ClusterError
from forerun.cluster.discovery import discover, show_warnings
from forerun.cluster.inputs import endpoint
from forerun.cluster.machine import visible_gpus
from forerun.cluster.paddle_calls import get_trainers_num
from forerun.settings.cluster import DiscoverySettings

SETTINGS = DiscoverySettings
_KEYS = (
    *("source", "world_size", "nnodes", "node_rank", "master_host", "master_port"),
    *("endpoints", "global_ranks_on_this_node"),
)


def run(settings: DiscoverySettings, as_json: bool) -> None:
    try:
        cluster = discover(settings, default_processes=visible_gpus() or 1)
        trainers = get_trainers_num()
    except ClusterError as error:
        if as_json:
            unknown = dict.fromkeys((*_KEYS, "trainers_num"))
            print_result(unknown | {"warnings": [], "error": error.code}, as_json)
        raise
    show_warnings(cluster)
    result = {key: getattr(cluster, key) for key in _KEYS} | {
        "trainers_num": trainers,
        "warnings": [notice.code for notice in cluster.warnings],
        "error": None,
    }
    print_result(result, as_json, *_lines(cluster))


def _lines(cluster: Cluster) -> list[str]:
    rows = {
        "source": cluster.source,
        "processes": cluster.world_size,
        "nodes": cluster.nnodes,
        "this node": cluster.node_rank,
        "its ranks": " ".join(map(str, cluster.global_ranks_on_this_node or ())) or None,
        "master": endpoint(cluster.master_host, cluster.master_port),
        "endpoints": " ".join(cluster.endpoints or ()) or None,
    }
    return [f"{title:11}{'unknown' if value is None else value}" for title, value in rows.items()]
