#!/bin/sh
# Builds dist/rangegate_VERSION_ARCH.deb, for the Debian release and architecture that it runs on.
# Arguments: the Python to put in it, and then the system libraries that the package depends on.
set -eu
umask 022
python=$("$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix))')
shift
root=build/deb
program=$root/usr/lib/rangegate

unfit() {
    echo "The Python in $python cannot be moved into a package. Name one that can, such as" \
        "conda-forge's: make deb PYTHON=FOLDER/bin/python" >&2
    exit 1
}

# Debian's own Python is too old, so the package brings one.
case $python in /usr | /usr/local) unfit ;; esac
rm -rf $root build/lib
mkdir -p $program/bin
cp -L "$python/bin/python3" $program/bin/python
cp -a "$python/lib" $program/
rm -r $program/lib/python3.*/site-packages/*
if ldd $program/bin/python $program/lib/*/lib-dynload/*.so | grep -qF "=> $python/"; then unfit; fi
$program/bin/python -Im ensurepip >/dev/null
$program/bin/python -Im pip install --quiet --disable-pip-version-check --no-warn-script-location \
    --root-user-action ignore --constraint constraints.txt \
    '.[console,metrics,mqtt,osdp,postgres,realsense]'
# These name the folder of the build.
find $program/bin -type f ! -name python -delete
rm $program/lib/*/site-packages/rangegate-*.dist-info/direct_url.json

install -m 644 -t $program/lib/python3.??/site-packages packaging/sitecustomize.py
install -D packaging/rangegate $root/usr/bin/rangegate
install -D -m 644 -t $root/lib/systemd/system systemd/*.service
# An earlier install from source must not come first.
sed -i '/^Environment=PATH=/c Environment=PATH=/usr/bin' $root/lib/systemd/system/*.service
install -D -m 644 -t $root/usr/share/rangegate systemd/*.conf
install -D -m 644 packaging/users.conf $root/usr/lib/sysusers.d/rangegate.conf
install -D -m 644 packaging/cameras.rules $root/lib/udev/rules.d/70-rangegate.rules
install -D -m 644 -t $root/usr/share/doc/rangegate README.md CHANGELOG.md LICENSE NOTICE
cp -r docs $root/usr/share/doc/rangegate/
install -D -t $root/DEBIAN packaging/DEBIAN/*

version=$($program/bin/python -Ic 'import importlib.metadata as m; print(m.version("rangegate"))')
cat >$root/DEBIAN/control <<END
Package: rangegate
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: The rangegate authors
Installed-Size: $(du -sk $root | cut -f1)
Depends: systemd, ca-certificates, tzdata$(printf ', %s' "$@")
Section: admin
Priority: optional
Description: decides who may pass a checkpoint from a 3D face scan
 The daemon, its console and its bridges. Run "rangegate setup NAME" next.
END
mkdir -p dist
rm -f dist/rangegate_*.deb
dpkg-deb --root-owner-group -Zzstd -z3 --build $root dist
