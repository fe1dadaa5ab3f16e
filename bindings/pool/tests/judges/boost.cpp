// Boost's containers, unordered, intrusive and MultiIndex.

#include <boost/circular_buffer.hpp>
#include <boost/container/deque.hpp>
#include <boost/container/flat_map.hpp>
#include <boost/container/list.hpp>
#include <boost/container/map.hpp>
#include <boost/container/small_vector.hpp>
#include <boost/container/stable_vector.hpp>
#include <boost/container/string.hpp>
#include <boost/container/vector.hpp>
#include <boost/intrusive/avl_set.hpp>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <boost/intrusive/unordered_set.hpp>
#include <boost/multi_index/hashed_index.hpp>
#include <boost/multi_index/member.hpp>
#include <boost/multi_index/ordered_index.hpp>
#include <boost/multi_index/random_access_index.hpp>
#include <boost/multi_index/sequenced_index.hpp>
#include <boost/multi_index_container.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered_map.hpp>
#include <boost/unordered_set.hpp>

#include "churn.h"

namespace container = boost::container;
namespace intrusive = boost::intrusive;
namespace multi = boost::multi_index;
using std::string;

// Two of its hooks keep bits in their pointers.
struct Item : intrusive::list_base_hook<>,
              intrusive::set_base_hook<intrusive::optimize_size<true>>,
              intrusive::avl_set_base_hook<intrusive::optimize_size<true>>,
              intrusive::unordered_set_base_hook<> {
    string name = word();
    bool operator<(const Item &other) const { return name < other.name; }
    bool operator==(const Item &other) const { return name == other.name; }
    friend size_t hash_value(const Item &item) { return std::hash<string>()(item.name); }
    friend void mix(const Item &item) { mix(item.name); }
};

using Row = std::pair<string, unsigned>;
using Table = multi::multi_index_container<
    Row, multi::indexed_by<multi::hashed_unique<multi::member<Row, string, &Row::first>>,
                           multi::ordered_non_unique<multi::member<Row, unsigned, &Row::second>>,
                           multi::sequenced<>, multi::random_access<>>>;
using Hashed = intrusive::unordered_multiset<Item>;

struct State {
    container::vector<string> vector;
    container::small_vector<string, 4> small_vector;
    container::stable_vector<string> stable_vector;
    container::deque<string> deque;
    container::list<string> list;
    container::map<string, string> map;
    container::flat_map<string, string> flat_map;
    container::string text;
    boost::circular_buffer<string> ring{100};
    boost::unordered_map<string, string> unordered_map;
    boost::unordered_multiset<string> unordered_multiset;
    boost::unordered_flat_map<string, string> unordered_flat_map;
    intrusive::list<Item> items;
    intrusive::multiset<Item> red_black;
    intrusive::avl_multiset<Item> avl;
    Hashed::bucket_type buckets[97];
    Hashed hashed{{buckets, 97}};
    Table table;
};

static void *create() { return new State; }

static void churn_items(State &state)
{
    for (int step = 0; step < 2000; step++) {
        if (auto item = somewhere(state.items); below(3) == 0 && item != state.items.end()) {
            state.red_black.erase(state.red_black.iterator_to(*item));
            state.avl.erase(state.avl.iterator_to(*item));
            state.hashed.erase(state.hashed.iterator_to(*item));
            state.items.erase_and_dispose(item, [](Item *item) { delete item; });
        } else {
            item = state.items.insert(item, *new Item);
            state.red_black.insert(*item);
            state.avl.insert(*item);
            state.hashed.insert(*item);
        }
    }
}

static void extend(void *pointer)
{
    State &state = *static_cast<State *>(pointer);
    churn_sequence(state.vector);
    churn_sequence(state.small_vector);
    churn_sequence(state.stable_vector);
    churn_sequence(state.deque);
    churn_sequence(state.list);
    churn_map(state.map);
    churn_map(state.flat_map);
    churn_map(state.unordered_map);
    churn_map(state.unordered_flat_map);
    churn_set(state.unordered_multiset);
    churn_items(state);
    for (int step = 0; step < 3000; step++) {
        string key = word();
        state.ring.push_back(key);
        state.text += key[0];
        if (below(4) == 0)
            state.table.erase(key);
        else if (auto [row, is_new] = state.table.insert({key, below(500)}); !is_new)
            state.table.modify(row, [](Row &row) { row.second = below(500); });
    }
    state.table.get<2>().reverse();
    state.table.get<3>().sort();
    Table copy = state.table;
    state.table.swap(copy);
}

static void describe(void *pointer)
{
    const State &state = *static_cast<State *>(pointer);
    show_both_ways("vector", state.vector);
    show_both_ways("small_vector", state.small_vector);
    show_both_ways("stable_vector", state.stable_vector);
    show_both_ways("deque", state.deque);
    show_both_ways("list", state.list);
    show_both_ways("map", state.map);
    show_both_ways("flat_map", state.flat_map);
    show_both_ways("string", state.text);
    show_both_ways("circular_buffer", state.ring);
    show_forwards("unordered_map", state.unordered_map);
    show_forwards("unordered_multiset", state.unordered_multiset);
    show_forwards("unordered_flat_map", state.unordered_flat_map);
    show_both_ways("intrusive list", state.items);
    show_both_ways("intrusive set", state.red_black);
    show_both_ways("intrusive avl_set", state.avl);
    show_forwards("intrusive unordered_set", state.hashed);
    show_forwards("hashed index", state.table);
    show_both_ways("ordered index", state.table.get<1>());
    show_both_ways("sequenced index", state.table.get<2>());
    show_both_ways("random access index", state.table.get<3>());
}
