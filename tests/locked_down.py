"""Real servers with their locks on: MIT Kerberos, OpenSSH, ZooKeeper, PostgreSQL, and Hive with TLS and over HTTP."""

import getpass
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from bq2hive.sandbox import hiveserver, processes, sshd, toolchain
from bq2hive.sandbox.processes import LOOPBACK, free_port, start

REALM = "BQ2HIVE.TEST"
PASSWORD = "planted-hive-password"
JAVA = Path(__file__).with_name("java")


def program(name):
    found = shutil.which(
        name,
        path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]),
    )
    assert found, f"{name} is not installed; .ci/run lists the packages that these tests need"
    return found


@contextmanager
def servers_in(root):
    for name in ("logs", "pids"):
        (root / name).mkdir(parents=True)
    try:
        yield root
    finally:
        processes.stop_all(root)


def start_kdc(root):
    """Returns the environment that points at it. The keytab holds both the services' keys and the user's."""
    port = free_port()
    (root / "krb5.conf").write_text(
        f"[libdefaults]\n default_realm = {REALM}\n udp_preference_limit = 1\n rdns = false\n dns_lookup_kdc = false\n"
        " dns_canonicalize_hostname = false\n"
        f"[kdcdefaults]\n kdc_listen = {LOOPBACK}:{port}\n kdc_tcp_listen = {LOOPBACK}:{port}\n"
        f"[realms]\n {REALM} = {{\n  kdc = {LOOPBACK}:{port}\n  database_name = {root}/principal\n"
        f"  key_stash_file = {root}/stash\n  max_renewable_life = 1d\n }}\n"
    )
    env = dict.fromkeys(("KRB5_CONFIG", "KRB5_KDC_PROFILE"), str(root / "krb5.conf")) | {
        "KRB5CCNAME": f"FILE:{root}/none"
    }
    toolchain.call([program("kdb5_util"), "create", "-s", "-P", "master"], **env)
    for name in ("hive/localhost", "HTTP/localhost", "etl"):
        for request in (f"addprinc -randkey -maxrenewlife 1day {name}", f"ktadd -k {root}/all.keytab {name}"):
            toolchain.call([program("kadmin.local"), "-q", request], **env)
    start(root, "kdc", port, [program("krb5kdc"), "-n"], **env).wait_until_listening()
    return env | {"JAVA_TOOL_OPTIONS": f"-Djava.security.krb5.conf={root}/krb5.conf"}


def kerberos_settings(root):
    principal, keytab = f"hive/localhost@{REALM}", root / "all.keytab"
    settings = {
        "hadoop.security.authentication": "kerberos",
        "dfs.block.access.token.enable": "true",
        "ignore.secure.ports.for.testing": "true",
        "dfs.permissions.enabled": "false",
        "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
        "dfs.web.authentication.kerberos.keytab": keytab,
        "yarn.resourcemanager.principal": principal,
        "sandbox.class.path": compiled(root / "classes"),
        "hive.server2.authentication": "KERBEROS",
        "hive.server2.thrift.sasl.qop": "auth-conf",
        "hive.server2.authentication.kerberos.principal": principal,
        "hive.server2.authentication.kerberos.keytab": keytab,
    }
    for node in ("namenode", "datanode"):
        settings |= {f"dfs.{node}.kerberos.principal": principal, f"dfs.{node}.keytab.file": keytab}
    return settings


def start_openssh(root, name, more=""):
    """Returns its port. Its keys are in root/name."""
    folder, port = root / name, free_port()
    sshd.write_keys(folder, port)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    (folder / "config").write_text(
        f"ListenAddress {LOOPBACK}:{port}\nHostKey {folder}/host_key\n"
        f"AuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nPasswordAuthentication no\nAllowUsers {getpass.getuser()}\nLogLevel DEBUG1\n"
        f"{more}\n"
    )
    start(root, name, port, [program("sshd"), "-D", "-e", "-f", folder / "config"]).wait_until_listening()
    return port


def hive_class_path():
    return f"{toolchain.jars('hive-3.1', toolchain.HIVE_JARS['3.1'])}/*"


def compiled(folder):
    folder.mkdir(exist_ok=True)
    toolchain.call(
        [toolchain.jdk(8) / "javac", "-proc:none", "-cp", hive_class_path(), "-d", folder, *JAVA.glob("*.java")]
    )
    return folder


def start_zookeeper(root):
    port = free_port()
    (root / "zoo.cfg").write_text(
        f"dataDir={root}/zoo\nclientPort={port}\nclientPortAddress={LOOPBACK}\ntickTime=2000\n"
    )
    command = [toolchain.jdk(8) / "java", "-cp", hive_class_path(), "org.apache.zookeeper.server.ZooKeeperServerMain"]
    start(root, "zookeeper", port, [*command, root / "zoo.cfg"]).wait_until_listening()
    return f"{LOOPBACK}:{port}"


def tls_settings(root):
    """A certificate for localhost from a private CA, which is written to root/ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(root / "ca.pem")
    issued = authority.issue_cert("localhost", key_type=trustme.KeyType.RSA)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    certificate = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes())
    locked = serialization.BestAvailableEncryption(b"keystore")
    (root / "keys.p12").write_bytes(pkcs12.serialize_key_and_certificates(b"hive", key, certificate, None, locked))
    return {
        "hive.server2.use.SSL": "true",
        "hive.server2.keystore.path": root / "keys.p12",
        "hive.server2.keystore.password": "keystore",
    }


def start_hive(root, name, file_system, settings):
    """Another Hive 3.1, with a metastore of its own, on an existing HDFS."""
    home = root / name
    for folder in ("logs", "hive"):
        (home / folder).mkdir(parents=True)
    (home / "pids").symlink_to(root / "pids")
    compiled(home / "hive")
    server = hiveserver.start_apache_hive(home, "3.1", "UTC", file_system, hiveserver.WITHOUT_ACID | settings)
    (root / "pids" / "hive").rename(root / "pids" / name)
    return server


def start_postgres_metastore(root):
    """Returns Hive's settings for it, and a function that runs SQL there."""
    port, data = free_port(), root / "postgres"
    data.mkdir()
    as_user = []
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root
        shutil.chown(data, "nobody")
        as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    subprocess.run(
        [*as_user, program("initdb"), "-A", "trust", "-U", "hive", "-N", data],
        check=True,
        capture_output=True,
        cwd=data,
    )
    options = ["-D", data, "-p", str(port), "-h", LOOPBACK, "-k", "", "-F"]
    start(root, "postgres", port, [*as_user, program("postgres"), *options]).wait_until_listening()
    driver = toolchain.shaded_jar("org.postgresql:postgresql:42.7.4")
    settings = {
        "javax.jdo.option.ConnectionURL": f"jdbc:postgresql://{LOOPBACK}:{port}/postgres",
        "javax.jdo.option.ConnectionDriverName": "org.postgresql.Driver",
        "javax.jdo.option.ConnectionUserName": "hive",
        "javax.jdo.option.ConnectionPassword": "none",
        "datanucleus.identifierFactory": "datanucleus1",
        "datanucleus.rdbms.useLegacyNativeValueStrategy": "true",
    }
    # Left to create its tables on demand, the metastore deadlocks on PostgreSQL.
    (root / "schema.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (jar,) = Path(hive_class_path()).parent.glob("hive-standalone-metastore-*.jar")
    subprocess.run([toolchain.jdk(8) / "jar", "xf", jar, "package.jdo"], cwd=root, check=True)
    tool = [
        "org.datanucleus.store.schema.SchemaTool",
        "-create",
        "-props",
        root / "schema.properties",
        root / "package.jdo",
    ]
    toolchain.call([toolchain.jdk(8) / "java", "-cp", f"{hive_class_path()}:{driver}", *tool])

    def sql(statement):
        toolchain.call(
            [program("psql"), "-h", LOOPBACK, "-p", str(port), "-U", "hive", "-d", "postgres", "-c", statement]
        )

    return settings | {"sandbox.class.path": driver}, sql
