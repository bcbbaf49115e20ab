// Frozen: the component stint::etcd, as the manual of release 0.1 shows it.
#include <stint/store/etcd.hpp>

static_assert(stint::store<stint::etcd_store>);

inline stint::any_store meet_in_etcd(stint::store_openers& stores) {
  const stint::etcd_options options{.ca_file = "ca.pem",
                                    .certificate_file = "client.pem",
                                    .key_file = "client.key",
                                    .timeout = stint::seconds{15}};
  stint::add_etcd(stores);
  stint::add_etcd(stores, options);
  return stint::etcd_store{"etcds://e1:2379/jobs/gpt", options};
}
