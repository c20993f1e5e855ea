// zerod::Credentials for Python.
#include "common/security/credentials.h"

#include <nanobind/stl/string.h>

#include "common/security/envelope.h"
#include "python/native/errors.h"
#include "python/native/parts.h"

namespace zerod::python {

void BindCredentials(nanobind::module_& module) {
  using Text = const std::string&;
  nanobind::class_<Credentials>(module, "Credentials")
      .def(nanobind::init<Text, Text, Text, Text, Text>())
      .def_ro("token", &Credentials::token)
      .def_ro("tls_ca", &Credentials::tls_ca)
      .def_ro("tls_cert", &Credentials::tls_cert)
      .def_ro("tls_key", &Credentials::tls_key)
      .def_ro("tls_name", &Credentials::tls_name);
  module.def("read_credentials",
             [](Text token_file, Text ca, Text cert, Text key, Text name, Text user) {
               return OrRaise(ReadCredentials({token_file, ca, cert, key, name, user}));
             });
  module.def("generate_credentials", [] { return OrRaise(GenerateCredentials()); });
  module.def("encrypt_for", [](Text certificate, Text secret) {
    return OrRaise(EncryptFor(certificate, secret));
  });
  module.def("decrypt_as", [](const Credentials& recipient, Text envelope) {
    return OrRaise(DecryptAs(recipient, envelope));
  });
}

}  // namespace zerod::python
