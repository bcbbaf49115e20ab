#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/saver.hpp>
#include <stint/elastic/detail/agent.hpp>
#include <stint/elastic/detail/donation.hpp>
#include <stint/elastic/detail/futility.hpp>
#include <stint/elastic/detail/secret.hpp>
#include <stint/job/detail/last_resort.hpp>
#include <stint/job/detail/run_directory.hpp>

namespace stint::detail {

/// The parts of a job that outlive its generations, wired together.
struct services {
  services(options given, std::shared_ptr<copier> side_stream)
      : setup{validated(std::move(given))},
        run{open_run()},
        rendezvous{open_rendezvous()},
        secret{job_secret(rendezvous, setup.secret_file)},
        device{std::move(side_stream)},
        events{std::make_shared<journal>(run, setup)},
        fate{std::make_shared<last_resort>(events, setup)},
        checkpoints{run,
                    device,
                    {setup.keep_checkpoints, setup.hang_timeout, sink(),
                     [records = generation_records{rendezvous}](std::int64_t generation) {
                       return records.has_successor(generation);
                     },
                     setup.fingerprint}},
        donations{random_bits() | 1U, setup.address, secret, device, setup.hang_timeout},
        control{
            {rendezvous, self(), secret, shape(), next_generation(run), sink(), on_eviction()}} {}

  options setup;
  any_store run;
  any_store rendezvous;
  std::string secret;
  std::shared_ptr<copier> device;
  std::shared_ptr<journal> events;
  std::shared_ptr<last_resort> fate;
  saver checkpoints;
  donation_service donations;
  agent control;
  futility_guard futility;
  int failed_final_saves = 0;

 private:
  static options validated(options given) {
    given.validate();
    if (given.host.empty()) given.host = host_name();
    return given;
  }

  any_store open_run() const {
    auto opened = setup.run_store ? *setup.run_store
                                  : open_writable(setup.run_dir, {"events", checkpoints_folder});
    require_own_checkpoints(opened, setup.fingerprint);
    return opened;
  }

  any_store open_rendezvous() const {
    if (setup.rendezvous.empty() && setup.run_store) return run;
    if (const auto end = setup.rendezvous.find("://"); end != std::string::npos) {
      return open_url(setup.rendezvous.substr(0, end));
    }
    return open_writable(setup.rendezvous.empty() ? setup.run_dir : setup.rendezvous,
                         {"generations"});
  }

  any_store open_url(const std::string& scheme) const {
    const auto opener = setup.stores.find(scheme);
    if (opener == setup.stores.end()) {
      throw config_error{"this program has no store for " + scheme +
                         ":// URLs; it would have to add one to options.stores"};
    }
    if (setup.secret_file.empty()) {
      throw config_error{"a secret is never kept in " + scheme + ", so give --secret-file"};
    }
    return opener->second(setup.rendezvous);
  }

  event_sink sink() const {
    return [to = events](const event& news) { to->record(news); };
  }

  process self() const {
    return {donations.self(), donations.self().port,   setup.host,
            setup.launch_id,  process_mark::of_self(), unix_time() - process_age().count()};
  }

  job_shape shape() const {
    job_shape result{setup, mesh::fixed_size(setup.axes)};
    const auto elastic = std::ranges::find(setup.axes, axis::elastic, &axis::size);
    result.inner_size = mesh::fixed_size({elastic, setup.axes.end()});
    return result;
  }

  std::function<void(std::int64_t, const std::string&)> on_eviction() const {
    return std::bind_front(&last_resort::give_up, fate);
  }
};

}  // namespace stint::detail
