#!/usr/bin/env bash
# Builds small FFmpeg libraries under the LGPL, and prints the folder that has them in `lib` and
# their terms in `licenses`. Beyond each other they need only the C library and zlib.
#
# The source is Debian's, in the version of the installed headers, so the libraries can stand in
# for the system's under a program that was built here. They are kept in the user's cache.
set -euo pipefail

# As `FORMATS` in data/src/video/container.rs, under the names that `configure` has for them.
DEMUXERS=(mov matroska avi mpegts mpegps flv asf ogg mxf dv nut ivf yuv4mpegpipe h264 hevc m4v
  mpegvideo mjpeg gif apng image_{jpeg,png,webp,bmp,ppm,pgm,pbm,gif}_pipe)
DECODERS=(h264 hevc vp8 vp9 libdav1d mpeg1video mpeg2video mpeg4 h263 flv vp6f theora msmpeg4v{2,3}
  wmv{1,2,3} vc1 dvvideo prores dnxhd ffv1 huffyuv qtrle rawvideo mjpeg png apng gif webp bmp tiff
  ppm pgm pbm)
# Sound is never decoded, but probing a file is quicker when its packets can be told apart.
PARSERS=(h264 hevc vp8 vp9 av1 mpegvideo mpeg4video h263 vp3 vc1 dnxhd mjpeg png gif webp bmp pnm
  aac aac_latm ac3 mpegaudio opus vorbis)
joined() { local IFS=,; echo "$*"; }
OPTIONS=(--enable-shared --disable-static --disable-debug --disable-autodetect --disable-network
  --disable-programs --disable-doc --disable-{avdevice,avfilter,swresample}
  --disable-everything --enable-zlib --enable-libdav1d --enable-bsf=extract_extradata
  "--enable-demuxer=$(joined "${DEMUXERS[@]}")" "--enable-decoder=$(joined "${DECODERS[@]}")"
  "--enable-parser=$(joined "${PARSERS[@]}")" --enable-encoder=mjpeg,mpeg4,png --enable-muxer=mp4)

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

source_version() {
  dpkg-query -W -f '${source:Version}' "$1"
}

# Into ./source, from wherever apt has the headers. The system's own lists are left as they are.
fetch_source() {
  mkdir -p lists/partial none
  apt-cache madison libavcodec-dev |
    awk -F '|' '$3 ~ /Packages/ { split($3, at, " "); split(at[2], suite, "/")
      print "deb-src", at[1], suite[1], suite[2] }' | sort -u >sources.list
  local apt=(apt-get -qq "-oDir::Etc::SourceList=$PWD/sources.list" "-oDir::Cache=$PWD/cache"
    "-oDir::Etc::SourceParts=$PWD/none" "-oDir::State::Lists=$PWD/lists"
    "-oAPT::Sandbox::User=$(id -un)")
  "${apt[@]}" update && "${apt[@]}" source --download-only "ffmpeg=$version" ||
    fail "apt has no source of FFmpeg $version. Run \`apt-get update\`, upgrade libavcodec-dev and try again"
  dpkg-source --no-check -x ffmpeg_*.dsc source >/dev/null
}

# With glibc 2.36's arc4random, the libraries would not load on Ubuntu 22.04. No option leaves it out.
WITHOUT_ARC4RANDOM='s/HAVE_ARC4RANDOM\(_BUF\)\? 1/HAVE_ARC4RANDOM\1 0/'

compile() {
  (cd source && ./configure "${OPTIONS[@]}" && sed -i "$WITHOUT_ARC4RANDOM" config.h && make -j "$(nproc)") >build.log 2>&1 ||
    fail "FFmpeg did not build: $(tail -n 20 build.log)"
  grep -q '^License: LGPL version 2.1' build.log || fail "these options are not all under the LGPL"
}

# Into ./built, each library under the name by which programs ask for it.
collect() {
  mkdir -p built/{lib,licenses}
  local library copy
  for library in source/lib{avcodec,avformat,avutil,swscale}/lib*.so \
    "$(pkg-config --variable=libdir dav1d)/libdav1d.so"; do
    copy=built/lib/$(patchelf --print-soname "$library")
    strip --strip-unneeded -o "$copy" "$library"
    patchelf --set-rpath '$ORIGIN' "$copy"
  done
  cp source/COPYING.LGPLv2.1 built/licenses/FFmpeg-LGPL-2.1.txt
  cp source/LICENSE.md built/licenses/FFmpeg-LICENSE.md
  cp /usr/share/doc/libdav1d-dev/copyright built/licenses/dav1d.txt
  cat >built/licenses/FFmpeg-SOURCE.txt <<END
libavcodec, libavformat, libavutil and libswscale are FFmpeg (https://ffmpeg.org), under the GNU
Lesser General Public License, version 2.1 or later. They are based in part on the work of the
Independent JPEG Group. Another build of the same version may be put in their place.

Their source is the package ffmpeg $version of $(. /etc/os-release && echo "$PRETTY_NAME"),
unchanged, which \`apt-get source ffmpeg=$version\` fetches. They were built with:

./configure ${OPTIONS[*]}
sed -i '$WITHOUT_ARC4RANDOM' config.h

libdav1d is that system's build of dav1d $(source_version libdav1d-dev), under the BSD licence.
END
}

command -v dpkg-query >/dev/null || fail "FFmpeg's source comes from apt, so this needs Debian or Ubuntu"
"$(dirname "$0")/../scripts/setup.sh" nasm patchelf dpkg-dev libdav1d-dev zlib1g-dev >/dev/null
version=$(source_version libavcodec-dev)
recipe=$({ cat "$0"; echo "$version"; source_version libdav1d-dev; } | cksum | cut -d ' ' -f 1)
folder=${XDG_CACHE_HOME:-$HOME/.cache}/baton/ffmpeg-$recipe
if [[ ! -d $folder ]]; then
  echo "Building FFmpeg $version into $folder, which takes a few minutes" >&2
  work=$(mktemp -d "$folder.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  fetch_source >&2
  compile
  collect
  mv -T built "$folder"
fi
echo "$folder"
