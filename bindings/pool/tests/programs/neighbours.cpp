// A pool's objects meet code that knows nothing of pools. It is run twice.

#include <farlane/pool.h>

#include <cstring>
#include <fstream>
#include <functional>
#include <future>
#include <sstream>
#include <string>

#include "require.h"

int sum(int count);

struct Settings {
    const char *name;
    int (*compare)(const char *, const char *);
} defaults = {"a literal", strcmp};

static std::string printed(int number)
{
    std::ostringstream out;
    out << "a number, and it is " << number;
    return out.str();
}

struct State {
    std::string path = "/proc/self/cmdline", text;
    Settings settings;
    std::function<int(int)> upper = ::toupper;
};

int main()
{
    farlane_pool *pool = farlane_pool_open("a.pool", FARLANE_POOL_CREATE);
    auto **root = reinterpret_cast<State **>(farlane_pool_root(pool, "state", 1));
    farlane_pool_enter(pool);
    if (!*root) {
        *root = new State;
        std::ostringstream out(printed(7));
        (*root)->text.~basic_string();
        new (&(*root)->text) std::string(out.str());
        Settings *volatile source = &defaults;
        (*root)->settings = *source;
    }
    State &state = **root;
    std::string word;
    REQUIRE(std::istringstream(state.text) >> word && word == "a" && state.text.back() == '7');
    REQUIRE(std::ifstream(state.path).is_open());
    REQUIRE(std::async([] { return sum(100); }).get() == 100);
#ifdef __FARLANE_COMPILED__
    REQUIRE(state.settings.compare(state.settings.name, "a literal") == 0 && state.upper('a') == 'A');
#else
    // The C library is elsewhere in each run.
    state.settings.compare = nullptr;
    std::function<int(int)>([](int) { return 0; }).swap(state.upper);
#endif
    REQUIRE(farlane_pool_commit(pool) == 0);
    try {
        throw std::out_of_range(state.text);
    } catch (const std::exception &error) {
        REQUIRE(farlane_pool_rollback(pool) == 0);
        farlane_pool_close(pool);
        REQUIRE(printed(7) == error.what());
    }
}
