# The Debian package: `cpack --config BUILD/CPackConfig.cmake -B dist`. It is the component "deb",
# which no other installation includes. Its paths are those in the unit, whatever the prefix.

set(deb COMPONENT deb EXCLUDE_FROM_ALL)
set(doc usr/share/doc/zerod)
install(TARGETS zerod zeroctl DESTINATION usr/bin ${deb})
install(FILES systemd/zerod.service DESTINATION usr/lib/systemd/system ${deb})
install(FILES systemd/zerod.sysusers DESTINATION usr/lib/sysusers.d RENAME zerod.conf ${deb})
install(FILES systemd/zerod.tmpfiles DESTINATION usr/lib/tmpfiles.d RENAME zerod.conf ${deb})
install(FILES systemd/zerod.env DESTINATION etc/zerod ${deb})
install(FILES systemd/examples/gpu.conf systemd/examples/storage.conf
  DESTINATION ${doc}/examples ${deb})
install(FILES ../docs/systemd.md DESTINATION ${doc} ${deb})

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} zerod deb /)
set(CPACK_PACKAGING_INSTALL_PREFIX /)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The zerod maintainers" CACHE STRING "The package's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "daemon that holds and updates ZeRO training state")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "zerod keeps the partitioned weights and optimizer state of PyTorch jobs, so
that trainers can crash, join or leave. This package has the daemon, zeroctl
and a systemd unit. Trainers need the Python package.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "procps, systemd")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "acl, openssl")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
