"""Writes the chart's values schema, whose settings come from the model. --check only compares."""

import json
from typing import Any

from moesaic.core.settings import DTYPE_ALIASES, SERVE_OPTIONS, Settings
from scripts.generated import ROOT, write_or_check

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
SWITCH: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}  # Kubernetes checks these
LIST: Schema = {"type": "array"}
TEXTS: Schema = {"type": "object", "additionalProperties": TEXT}
SCALARS: Schema = OBJECT | {"additionalProperties": {"type": ["string", "number", "boolean"]}}
COUNT: Schema = {"type": ["integer", "string"], "minimum": 1, "pattern": "^[1-9][0-9]*$"}
SIZE: Schema = TEXT | {"pattern": r"^[0-9]+(\.[0-9]+)?[MGT]i?$"}
_AS_TEXT = {"integer": "^(0|[1-9][0-9]*)$", "number": r"^[0-9]*\.?[0-9]+$"}


def closed(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def in_any_case(words: list[str]) -> str:
    spelt = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return f"^({'|'.join(spelt)})$"


def setting(name: str, field: Schema) -> Schema:
    """Each may also be text, as `Settings.parse` allows."""
    field = field | field.get("anyOf", [{}])[0]
    if name == "served_model_name":
        return {"description": field["description"], "type": ["string", "null", "number", "array"]}
    kept = ("description", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    schema = {key: field[key] for key in kept if key in field}
    if name == "device":  # the pods' GPUs are asked for before anything could look for one
        schema = {"pattern": in_any_case(["cuda", "cpu"])}
    elif "enum" in field:
        schema["pattern"] = in_any_case(field["enum"] + list(DTYPE_ALIASES) * (name == "dtype"))
    elif field["type"] == "boolean":
        schema["pattern"] = in_any_case(["true", "false", "yes", "no", "on", "off"])
    elif field["type"] in _AS_TEXT:
        schema["pattern"] = _AS_TEXT[field["type"]]
    other = "number" if field["type"] == "string" else field["type"]
    return schema | {"type": ["string", "null", *[other] * ("enum" not in field)]}


def settings() -> Schema:
    fields = Settings.model_json_schema()["properties"]
    schema = closed() | {"required": ["model"]}
    for name in sorted(fields.keys() - SERVE_OPTIONS.keys()):
        schema["properties"][name] = setting(name, fields[name])
        if "_" in name:
            reference = {"$ref": f"#/properties/settings/properties/{name}"}
            schema["properties"][name.replace("_", "-")] = reference
    return schema


def values() -> Schema:
    pod = {"resources": OBJECT, "nodeSelector": TEXTS, "tolerations": LIST, "affinity": OBJECT}
    host = closed(host=TEXT, annotations=TEXTS)
    port = COUNT | {"maximum": 65535}
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | closed(
        settings=settings(),
        image=closed(
            repository=TEXT | {"minLength": 1},
            tag={"type": ["string", "integer"]},
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets=LIST | {"items": TEXT},
        ),
        head=closed(**pod, annotations=TEXTS),
        routers=closed(**pod, annotations=TEXTS),
        redis=closed(address=TEXT),
        workers=closed(
            **pod, annotations=TEXTS, ranksPerPod=COUNT, gpuResource=TEXT, runtimeClassName=TEXT
        ),
        sharedMemory=SIZE,
        rdma=closed(enabled=SWITCH, resources=SCALARS, env=SCALARS),
        flashinfer=closed(imexClaimTemplate=TEXT),
        storage=closed(
            existingClaim=TEXT,
            create=SWITCH,
            size=SIZE,
            className=TEXT,
            accessMode={"enum": ["ReadWriteMany", "ReadWriteOnce"]},
        ),
        secrets=closed(hubToken=TEXT, apiKeys=TEXT, adminKeys=TEXT, redis=TEXT, tls=TEXT),
        service=closed(
            type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
            httpPort=port,
            grpcPort=port,
            annotations=TEXTS,
        ),
        ingress=closed(className=TEXT, http=host, grpc=host),
        probes=closed(startupSeconds=COUNT, unresponsiveSeconds=COUNT),
        disruptionBudget=closed(
            enabled=SWITCH,
            minWorkers={
                "type": ["integer", "string", "null"],
                "minimum": 0,
                "pattern": _AS_TEXT["integer"],
            },
            protectHead=SWITCH,
        ),
        networkPolicy=closed(enabled=SWITCH, clients=LIST, operator=OBJECT),
        monitoring=closed(
            podMonitor=SWITCH,
            alerts=SWITCH,
            dashboards=SWITCH,
            interval=TEXT | {"pattern": "^[0-9]+[sm]$"},
            labels=TEXTS,
        ),
        rayTokenAuth=SWITCH,
        env=SCALARS,
        podSecurityContext=OBJECT,
        **{"global": OBJECT},  # Helm adds it to a subchart
    )


if __name__ == "__main__":
    path = ROOT / "helm" / "values.schema.json"
    write_or_check({path: json.dumps(values(), indent=1) + "\n"}, path.parent.glob(path.name))
