"""AWS's Glue and STS as moto plays them, behind a proxy that can change their answers."""

import json
import logging
from functools import cached_property
from uuid import UUID

import boto3
from moto.server import ThreadedMotoServer

from tests.servers.http_proxy import Answer, HttpProxy
from tests.servers.process import free_port

REGION, ACCESS_KEY, SECRET_KEY = "eu-west-1", "AKIAHEADRACETESTS000", "secret/of+the=tests"
SETTINGS = {"region": REGION, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
ENVIRONMENT = {"AWS_REGION": REGION, "AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}


def refusal(status, code, message="no"):
    """An error as Glue's protocol words it."""
    return Answer(status, json.dumps({"__type": code, "message": message}).encode())


class Moto(HttpProxy):
    """`requests` has those that Headrace made."""

    def __init__(self):
        port = free_port()
        self._moto = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        super().__init__(f"http://127.0.0.1:{port}")
        self.requests = []

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto.start()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._moto.stop()

    @cached_property
    def glue(self):
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
        return session.client("glue", endpoint_url=self._upstream)

    @property
    def settings(self):
        """The `aws` section of a config."""
        return SETTINGS | {"glue_endpoint": self.endpoint}

    def forward(self, request):
        self.requests.append(request)
        return super().forward(request)

    def reset(self):
        vars(self).pop("answer", None)
        self.requests.clear()
        for registry in self.glue.list_registries()["Registries"]:
            self.glue.delete_registry(RegistryId={"RegistryName": registry["RegistryName"]})

    def register(self, name, schema, data_format="AVRO", registry="default-registry"):
        """Returns the version's id."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        if all(each["RegistryName"] != registry for each in self.glue.list_registries()["Registries"]):
            self.glue.create_registry(RegistryName=registry)
        try:
            version = self.glue.create_schema(
                RegistryId={"RegistryName": registry},
                SchemaName=name,
                DataFormat=data_format,
                Compatibility="NONE",
                SchemaDefinition=text,
            )
        except self.glue.exceptions.AlreadyExistsException:
            schema_id = {"RegistryName": registry, "SchemaName": name}
            version = self.glue.register_schema_version(SchemaId=schema_id, SchemaDefinition=text)
        return UUID(version["SchemaVersionId"])
