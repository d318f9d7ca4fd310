"""Gets a Java server's jars through Maven, once. `python -m tests.servers.maven` gets them all."""

import hashlib
import subprocess
from pathlib import Path

from tests.needs import CACHE, missing, program
from tests.servers.process import cache_lock

HERE = Path(__file__).parent
COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto", "-XX:-UsePerfData"]


def jars(name, poms=HERE):
    """The folder that holds what <name>-pom.xml depends on."""
    pom = poms / f"{name}-pom.xml"
    folder = CACHE / f"{name}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:8]}"
    with cache_lock(name):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            options = ["-B", "-q", "-f", pom, "-DincludeScope=runtime", f"-DoutputDirectory={partial}"]
            maven = subprocess.run([program("mvn"), *options, COPY_GOAL], capture_output=True, text=True)
            if maven.returncode:
                missing(f"Maven could not get {name}: {maven.stdout[-1000:]}")
            partial.rename(folder)
    return folder


if __name__ == "__main__":
    for pom in sorted(HERE.glob("*-pom.xml")):
        jars(pom.name.removesuffix("-pom.xml"))
