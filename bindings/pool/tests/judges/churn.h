// Changes and describes containers by their common interfaces.

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "judge.h"

// Some are short enough to lie inside their string.
static inline std::string word()
{
    unsigned number = below(3000);
    return std::string(number % 31, char('a' + number % 26)) + std::to_string(number);
}

static inline void mix(const std::string &text) { mix_text(text.c_str()); }

template <class A, class B> void mix(const std::pair<A, B> &pair)
{
    mix(pair.first);
    mix(pair.second);
}

template <class Container> void show_forwards(const char *name, const Container &container)
{
    for (const auto &item : container)
        mix(item);
    show(name);
}

template <class Container> void show_both_ways(const char *name, const Container &container)
{
    std::for_each(container.rbegin(), container.rend(), [](const auto &item) { mix(item); });
    show_forwards(name, container);
}

template <class Container> auto somewhere(Container &container)
{
    return std::next(container.begin(), below(std::min<unsigned>(container.size(), 60) + 1));
}

// By way of the stack, where pointers have their other form.
template <class Container> void shuffle_about(Container &container)
{
    Container copy = container, moved = std::move(container);
    REQUIRE(copy == moved);
    container = copy;
    container.swap(moved);
    REQUIRE(container == copy);
}

template <class Sequence> void churn_sequence(Sequence &sequence)
{
    for (int step = 0; step < 1500; step++) {
        auto place = somewhere(sequence);
        if (unsigned choice = below(4); choice == 0 && place != sequence.end())
            sequence.erase(place);
        else
            sequence.insert(choice == 1 ? place : sequence.end(), word());
    }
    shuffle_about(sequence);
}

template <class Container, class Add> void churn_keyed(Container &container, const Add &add)
{
    for (int step = 0; step < 4000; step++) {
        std::string key = word();
        mix(container.count(key));
        if (below(3) == 0)
            container.erase(key);
        else
            add(key);
    }
    shuffle_about(container);
}

template <class Set> void churn_set(Set &set)
{
    churn_keyed(set, [&](const std::string &key) { set.insert(key); });
}

template <class Map> void churn_map(Map &map)
{
    churn_keyed(map, [&](const std::string &key) { map[key] += char('a' + below(26)); });
}
