#!/bin/sh
# Boots a new Debian machine in a container, twice, and runs scenario.py in it. Needs root.
set -eu
machine=$(mktemp -d)
trap 'rm -rf --one-file-system "$machine"' EXIT
chmod 755 "$machine"
bin=.venv/bin

# Only the package's dependencies and an MQTT broker. The machine itself has no network.
dependencies=$(dpkg-deb --field dist/rangegate_*.deb Depends | sed 's/ ([^)]*)//g; s/ //g')
mmdebstrap --quiet --variant=apt --include="systemd-sysv,dbus,mosquitto,$dependencies" \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$machine"

test_directory=$machine/root/test
mkdir -p "$test_directory/dist"
cp dist/rangegate_*.deb "$test_directory/dist"
cp docs/guides/installation.md tests/system/scenario.py .venv/models/face_recognition_sface_*.onnx "$test_directory"
$bin/rangegate simulate "$test_directory/set" --people 2 --strangers 0 >/dev/null

cat >"$machine/etc/systemd/system/scenario.service" <<END
[Unit]
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Type=oneshot
WorkingDirectory=/root/test
Environment=HOME=/root
ExecStart=/opt/python/bin/python -u scenario.py
StandardOutput=append:/root/test/log
TimeoutStartSec=15min
END
mkdir -p "$machine/etc/systemd/system/graphical.target.wants"
ln -s ../scenario.service "$machine/etc/systemd/system/graphical.target.wants/"

for boot in first second; do
    # The scenario uses the Python that the package was built from.
    systemd-nspawn --quiet --boot --directory "$machine" --register=no --keep-unit \
        --private-network --console=pipe \
        --bind-ro "$PWD/build/deb/usr/lib/rangegate:/opt/python" \
        </dev/null >/dev/null 2>&1 || true
    cat "$test_directory/log" && rm "$test_directory/log"
    test -e "$test_directory/passed-$boot" || { journalctl -D "$machine/var/log/journal" -u 'rangegate*' -n 40; exit 1; }
done
