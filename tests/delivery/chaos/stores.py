"""The two kinds of store, each with its own way to fail."""

import obstore


class Disk:
    name = "local disk"

    def __init__(self, folder, compression="none"):
        self.root = folder / "out"
        self.output, self.environment = {"path": str(self.root), "compression": compression}, {}

    def fail(self, replicas):
        for replica in replicas:
            replica.limit_file_size(100)

    def mend(self, replicas):
        for replica in replicas:
            replica.limit_file_size()

    def visible(self, topic):
        """The size of each file that a plain glob finds."""
        patterns = (f"{topic}/data/*", f"{topic}/dead-letters/*")
        found = [path for pattern in patterns for path in self.root.glob(pattern)]
        return {str(path.relative_to(self.root)): path.stat().st_size for path in found}

    def fetch(self, path):
        return self.root / path


class Bucket:
    name = "S3"

    def __init__(self, folder, s3):
        url = s3.new_url()
        self._folder, self._s3, self._client = folder, s3, s3.client(url)
        self.output = {"path": url, "options": s3.options, "spool_dir": str(folder / "spool")}
        self.environment = {f"AWS_{key.upper()}": value for key, value in s3.options.items()}

    def fail(self, _):
        self._s3.stop()

    def mend(self, _):
        self._s3.start()

    def visible(self, topic):
        listings = [obstore.list(self._client, f"{topic}/{each}") for each in ("data", "dead-letters")]
        return {file["path"]: file["size"] for listing in listings for file in listing.collect()}

    def fetch(self, path):
        copy = self._folder / "copy" / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(self._client.get(path).bytes())
        return copy
