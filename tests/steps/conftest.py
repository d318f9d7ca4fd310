from tests.ingest.conftest import rig

__all__ = ["rig"]
