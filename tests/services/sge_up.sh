#!/bin/bash
# Start a single-node Grid Engine, as root.
# Usage: unshare --net --uts --mount sge_up.sh DIR
# The daemons cannot bind to one address, so their network namespace has only loopback. Enter it
# with `nsenter --target $(cat DIR/qmaster/qmaster.pid) --net --uts --mount`, and SGE_ROOT=DIR.
# Requires: apt-get install -y gridengine-master gridengine-exec gridengine-client iproute2
set -eu
directory=$1
[ "$(ip -brief link | grep -vc '^lo\|DOWN')" = 0 ] || { echo "The network namespace has an interface other than loopback; run this under unshare --net." >&2; exit 1; }
ip link set lo up; hostname node
printf '127.0.0.1 node localhost\n' > "$directory/hosts"; mount --bind "$directory/hosts" /etc/hosts
mkdir -p "$directory"/{default/common,spooldb,qmaster,execd}
for subdirectory in bin lib util utilbin; do ln -s "/var/lib/gridengine/$subdirectory" "$directory"; done
export SGE_ROOT=$directory SGE_CELL=default
config_substitutions="s|/var/spool/gridengine|$directory|; s|sgeadmin|none|; s|^\(min_.id\).*|\1 0|"
sed "$config_substitutions" /usr/share/gridengine/default-bootstrap > "$directory/default/common/bootstrap"
sed "$config_substitutions" /usr/share/gridengine/default-configuration > "$directory/configuration"
echo node > "$directory/default/common/act_qmaster"
tools_directory=/usr/lib/gridengine
resources_directory=/usr/share/gridengine/util/resources
$tools_directory/spoolinit berkeleydb libspoolb "$directory/spooldb" init
$tools_directory/spooldefaults configuration "$directory/configuration"
$tools_directory/spooldefaults complexes $resources_directory/centry
$tools_directory/spooldefaults usersets $resources_directory/usersets
$tools_directory/spooldefaults managers root
$tools_directory/sge_qmaster
for _ in $(seq 60); do qconf -as node 2>/dev/null && break; sleep .5; done
qconf -ssconf | sed 's/^\(schedule_interval\).*/\1 0:0:1/' > "$directory/scheduler"; qconf -Msconf "$directory/scheduler"
qconf -sq | sed 's/^\(qname\).*/\1 all.q/; s/^\(hostlist\).*/\1 node/; s/^\(slots\).*/\1 2/
  s/^\(load_thresholds\|pe_list\).*/\1 NONE/; s|^\(shell \).*|\1 /bin/bash|; s/^\(h_rt\).*/\1 24:00:00/' > "$directory/queue"
qconf -Aq "$directory/queue"
$tools_directory/sge_execd
for _ in $(seq 120); do qstat -f | grep -q 'all.q.*lx-[a-z0-9]* *$' && exit 0; sleep .5; done; exit 1
