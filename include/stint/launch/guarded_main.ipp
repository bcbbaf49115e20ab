#include <sys/socket.h>

#include <cstdio>
#include <exception>

#include <stint/core/detail/crash_handler.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/printable.hpp>
#include <stint/launch/guarded_main.hpp>

namespace stint {

int guarded_main(const std::function<void()>& body) noexcept {
  const auto fail = [](const std::exception& problem, int status) {
    const auto text = printable(problem.what(), "\n");
    const auto launcher = environment::of_process().text("STINT_ERROR_FD");
    const int socket =
        launcher ? static_cast<int>(std::strtol(launcher->c_str(), nullptr, 10)) : -1;
    if (::send(socket, text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
      const auto* label = status == exit_status::requeue ? "" : "error: ";
      std::fputs((label + text + "\n").c_str(), stderr);
    }
    return status;
  };
  detail::occupy_standard_descriptors();
  try {
    detail::crash_handler::install();
    body();
    return exit_status::success;
  } catch (const config_error& problem) {
    return fail(problem, exit_status::bad_input);
  } catch (const damage_error& problem) {
    return fail(problem, exit_status::bad_input);
  } catch (const no_progress& problem) {
    return fail(problem, exit_status::give_up);
  } catch (const preempted& notice) {
    return fail(notice, exit_status::requeue);
  } catch (const fatal_error& problem) {
    return fail(problem, exit_status::replace_me);
  } catch (const std::exception& problem) {
    return fail(problem, exit_status::failure);
  }
}

}  // namespace stint
