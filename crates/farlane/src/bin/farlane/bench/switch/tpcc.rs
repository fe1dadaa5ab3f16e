//! The locks that TPC-C's five transactions take.
//!
//! A warehouse and a district each have a lock. So has each district's part of the four tables that
//! grow, which keeps out phantoms. Customers and stock are locked by partition. Items never change.

use farlane::lock::Mode::{self, Exclusive, Shared};
use fastrand::Rng;

pub const CLIENTS: usize = 8;

/// Of each client.
pub const TERMINALS: usize = 8;

/// Of each warehouse.
const DISTRICTS: usize = 10;
const ITEMS: usize = 100_000;
const STOCK_PARTS: usize = 30;

/// Of each district.
const CUSTOMERS: usize = 3000;
const CUSTOMER_PARTS: usize = 3;

/// In the order in which they are locked.
#[derive(Clone, Copy)]
enum Table {
    Warehouse,
    District,
    Customer,
    History,
    Order,
    NewOrder,
    OrderLine,
    Stock,
}

/// By table: the locks for each warehouse.
const LOCKS: [usize; 8] = [
    1,
    DISTRICTS,
    DISTRICTS * CUSTOMER_PARTS,
    DISTRICTS,
    DISTRICTS,
    DISTRICTS,
    DISTRICTS,
    STOCK_PARTS,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    /// Below [`Database::locks`].
    pub id: usize,
    pub mode: Mode,
}

#[derive(Clone, Copy)]
pub struct Database {
    /// The warehouses of each client.
    each: usize,
}

impl Database {
    pub fn new(each: usize) -> Self {
        Self { each }
    }

    fn warehouses(self) -> usize {
        self.each * CLIENTS
    }

    pub fn locks(self) -> usize {
        self.warehouses() * LOCKS.iter().sum::<usize>()
    }
}

/// One terminal's transactions, which are the same in every run.
pub struct Script {
    base: Database,
    client: usize,
    random: Rng,
    /// Those of the present transaction, by id, so that taking them in turn cannot deadlock.
    pub locks: Vec<Lock>,
}

impl Script {
    pub fn new(base: Database, client: usize, terminal: usize) -> Self {
        let random = Rng::with_seed((client * TERMINALS + terminal) as u64);
        let mut script = Self { base, client, random, locks: Vec::new() };
        script.advance();
        script
    }

    /// Goes on to the next transaction, at any of the client's warehouses.
    pub fn advance(&mut self) {
        let home = self.client * self.base.each + self.random.usize(..self.base.each);
        let district = self.random.usize(..DISTRICTS);
        self.locks.clear();
        match self.random.u8(..100) {
            0..45 => self.new_order(home, district),
            45..88 => self.payment(home, district),
            88..92 => self.order_status(home, district),
            92..96 => self.delivery(home),
            _ => self.stock_level(home, district),
        }
        // No transaction wants one lock in both modes.
        self.locks.sort_unstable_by_key(|lock| lock.id);
        self.locks.dedup();
    }

    fn new_order(&mut self, home: usize, district: usize) {
        self.lock(Table::Warehouse, home, 0, Shared);
        self.lock_customer(home, district, Shared);
        for table in [Table::District, Table::Order, Table::NewOrder, Table::OrderLine] {
            self.lock(table, home, district, Exclusive);
        }
        for _ in 0..self.random.u8(5..=15) {
            let supplier = self.remote(1, home).unwrap_or(home);
            self.lock_stock(supplier, Exclusive);
        }
    }

    fn payment(&mut self, home: usize, district: usize) {
        self.lock(Table::Warehouse, home, 0, Exclusive);
        self.lock(Table::District, home, district, Exclusive);
        self.lock(Table::History, home, district, Exclusive);
        let remote = self.remote(15, home).map(|it| (it, self.random.usize(..DISTRICTS)));
        let (warehouse, district) = remote.unwrap_or((home, district));
        self.lock_customer(warehouse, district, Exclusive);
    }

    fn order_status(&mut self, home: usize, district: usize) {
        self.lock_customer(home, district, Shared);
        self.lock(Table::Order, home, district, Shared);
        self.lock(Table::OrderLine, home, district, Shared);
    }

    /// The oldest order of every district.
    fn delivery(&mut self, home: usize) {
        for district in 0..DISTRICTS {
            self.lock_customer(home, district, Exclusive);
            for table in [Table::Order, Table::NewOrder, Table::OrderLine] {
                self.lock(table, home, district, Exclusive);
            }
        }
    }

    /// The items of the last 20 orders, which have 10 on average.
    fn stock_level(&mut self, home: usize, district: usize) {
        self.lock(Table::District, home, district, Shared);
        self.lock(Table::OrderLine, home, district, Shared);
        (0..200).for_each(|_| self.lock_stock(home, Shared));
    }

    /// Another warehouse, so many times in a hundred.
    fn remote(&mut self, percent: u8, home: usize) -> Option<usize> {
        let all = self.base.warehouses();
        (self.random.u8(..100) < percent).then(|| (home + self.random.usize(1..all)) % all)
    }

    /// The specification's NURand, counted from 0 and with no offset.
    fn skewed(&mut self, mask: usize, rows: usize) -> usize {
        (self.random.usize(..=mask) | self.random.usize(1..=rows)) % rows
    }

    fn lock_customer(&mut self, warehouse: usize, district: usize, mode: Mode) {
        let part = self.skewed(1023, CUSTOMERS) * CUSTOMER_PARTS / CUSTOMERS;
        self.lock(Table::Customer, warehouse, district * CUSTOMER_PARTS + part, mode);
    }

    fn lock_stock(&mut self, warehouse: usize, mode: Mode) {
        let part = self.skewed(8191, ITEMS) * STOCK_PARTS / ITEMS;
        self.lock(Table::Stock, warehouse, part, mode);
    }

    fn lock(&mut self, table: Table, warehouse: usize, part: usize, mode: Mode) {
        let first = LOCKS[..table as usize].iter().sum::<usize>() * self.base.warehouses();
        self.locks.push(Lock { id: first + warehouse * LOCKS[table as usize] + part, mode });
    }
}
