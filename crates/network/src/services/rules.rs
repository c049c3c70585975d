//! The table's chains. All are NAT chains, which see only a connection's first packet, so no change
//! to them can cut a connection that is open.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;
use nlink::Result;
use nlink::netlink::nftables::{
    BaseChain, CmpOp, CtStatus, DynsetExpr, DynsetOp, Expr, Family, FibFlags, FibResult, Field,
    LookupExpr, Match, NatHook, NatStatement, NatType, NumgenKind, Priority, RawExpr, Register,
    Rule, Verdict,
};
use nlink::netlink::types::route::RouteType;

use super::parts::{Pool, Scope};
use super::sets::{self, Sets, WORDS};
use super::{Affinity, Frontend, Route};
use crate::nftables::{DESTINATION, SOURCE, load_address, match_ipv4, refuse};

/// Asks `postrouting` to masquerade. Network plugins leave this bit to the service proxy.
const MASQUERADE: u32 = 0x4000;

const LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 0);

const FRONTENDS: &str = "frontends";
const REFUSE: &str = "refuse";

/// A chain and its rules.
pub(super) struct Block {
    pub name: String,
    pub hook: Option<BaseChain>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub table: &'a str,
    /// With `None`, every pod of this node is among the hairpins.
    pub pods: Option<Ipv4Net>,
}

/// The chain that tries each of the scope's pools.
pub(super) fn pools_chain(scope: Scope) -> String {
    format!("{}-pools", scope.name())
}

pub(super) fn own_chain(frontend: Frontend) -> String {
    let address = frontend.address.map_or("node".into(), |address| address.to_string());
    format!("{}-{address}-{}", frontend.protocol, frontend.port).to_lowercase()
}

impl Rules<'_> {
    /// The chains that every table has. Each refers only to those before it.
    pub fn frame(self) -> Result<Vec<Block>> {
        let hooked =
            |hook, priority, block| Block { hook: Some(BaseChain::nat(hook, priority)), ..block };
        let prerouting = self.block("prerouting", |rule| {
            Ok(vec![rule.match_daddr_v4_not(LOOPBACK, 8).try_goto(FRONTENDS)?])
        })?;
        let output =
            self.block("output", |rule| Ok(vec![match_ipv4(rule).try_goto(FRONTENDS)?]))?;
        // The first NAT chain to translate is the last to run, and ours must clear its mark.
        let early = Priority::from_i32(Priority::SrcNat.to_i32() - 1);
        Ok(vec![
            self.block(REFUSE, |rule| Ok(refuse(rule)))?,
            self.pools(Scope::Port, [])?,
            self.pools(Scope::Address, [])?,
            self.translate(Scope::Port)?,
            self.translate(Scope::Address)?,
            self.block(FRONTENDS, |rule| {
                Scope::ALL.into_iter().map(|scope| self.enter(rule.clone(), scope)).collect()
            })?,
            hooked(NatHook::Prerouting, Priority::DstNat, prerouting),
            hooked(NatHook::Output, Priority::DstNat, output),
            hooked(NatHook::Postrouting, early, self.postrouting()?),
        ])
    }

    /// Sends a packet for one of the scope's frontends to be translated.
    fn enter(self, rule: Rule, scope: Scope) -> Result<Rule> {
        let frontends = LookupExpr::new(Sets(self.table).frontends(scope).name(), WORDS[0]);
        let rule = load(rule, scope.load_key()).expr(frontends);
        match scope {
            Scope::Address => rule,
            Scope::Port => rule
                .match_daddr_v4_not(LOOPBACK, 8)
                .match_fib_type(FibFlags::DADDR, RouteType::Local),
        }
        .try_goto(&format!("to-{}", scope.name()))
    }

    fn translate(self, scope: Scope) -> Result<Block> {
        self.block(&format!("to-{}", scope.name()), |rule| {
            let own = LookupExpr::new(Sets(self.table).chains(scope).name(), WORDS[0]);
            let pools = rule.clone().try_jump(&pools_chain(scope))?;
            let mut rules = vec![
                // Only a pod of this node is sure to be answered by way of this node.
                self.not_from_pods(rule.clone()).set_mark_masked(MASQUERADE, MASQUERADE),
                load(rule.clone(), scope.load_key()).expr(own.dreg(Register::Verdict)),
                pools.clone(),
                // A commit may have moved the frontend to a pool that the packet had just passed.
                pools,
            ];
            if scope == Scope::Address {
                rules.push(self.enter(rule.clone(), Scope::Port)?);
            }
            rules.push(rule.try_goto(REFUSE)?);
            Ok(rules)
        })
    }

    fn postrouting(self) -> Result<Block> {
        let masquerade = |rule: Rule| rule.nat(NatStatement::masquerade().fully_random());
        let pair = [(SOURCE, WORDS[0]), (DESTINATION, WORDS[1])];
        let pair = pair.map(|(offset, word)| load_address(offset, word));
        self.block("postrouting", |rule| {
            let translated =
                not_local(rule.clone().match_ct_status(CtStatus::DST_NAT), FibFlags::DADDR);
            Ok(vec![
                masquerade(load(translated, pair).expr(LookupExpr::new(sets::HAIRPINS, WORDS[0]))),
                rule.clone().match_mark_masked(0, MASQUERADE).accept(),
                // A tunnel's outer packet inherits the mark, and must not be translated too.
                rule.clone().set_mark_masked(0, MASQUERADE),
                masquerade(not_local(rule, FibFlags::DADDR)),
            ])
        })
    }

    /// Each pool has a chain, because a new rule that names a map makes the kernel read all of it.
    pub fn pools(self, scope: Scope, pools: impl IntoIterator<Item = Pool>) -> Result<Block> {
        let pools = pools.into_iter().filter(|pool| pool.scope == scope);
        self.block(&pools_chain(scope), |rule| {
            pools.map(|pool| rule.clone().try_jump(&pool.name())).collect()
        })
    }

    pub fn pool(self, pool: Pool) -> Result<Block> {
        let mut key = pool.scope.load_key();
        key.push(random(pool.size, WORDS[key.len()]));
        let endpoint = LookupExpr::new(pool.name(), WORDS[0]).dreg(WORDS[0]);
        self.block(&pool.name(), |rule| Ok(vec![load(rule, key).expr(endpoint).expr(dnat())]))
    }

    /// A frontend's own chain, after those that it refers to. What it returns goes to the pools.
    pub fn own(self, frontend: Frontend, route: &Route) -> Result<Vec<Block>> {
        let (name, affinity) = (own_chain(frontend), route.affinity.as_ref());
        let mut own = self.block(&name, |_| Ok(Vec::new()))?;
        let (mut blocks, rule) = (Vec::new(), self.rule(&name));
        if let Some(sources) = &route.sources {
            let check = self.block(&format!("{name}-sources"), |rule| {
                let allowed = sources.iter().map(|range| {
                    let rule = rule.clone().match_saddr(range.network(), range.prefix_len());
                    rule.then(Verdict::Return)
                });
                Ok(allowed.chain([rule.clone().drop()]).collect())
            })?;
            own.rules.push(rule.clone().try_jump(&check.name)?);
            blocks.push(check);
        }
        if let Some(endpoints) = &route.outside {
            let outside = self.block(&format!("{name}-outside"), |rule| {
                let mut rules = vec![rule.clone().set_mark_masked(0, MASQUERADE)];
                rules.extend(self.sticky(&rule, affinity, endpoints));
                rules.extend(spread(&rule, endpoints).map(|(rule, to)| send(rule, to)));
                rules.push(rule.try_goto(REFUSE)?);
                Ok(rules)
            })?;
            let from_outside = not_local(self.not_from_pods(rule.clone()), FibFlags::SADDR);
            own.rules.push(from_outside.try_goto(&outside.name)?);
            blocks.push(outside);
        }
        own.rules.extend(self.sticky(&rule, affinity, &route.endpoints));
        blocks.push(own);
        Ok(blocks)
    }

    /// A client that no set has room for passes all of these.
    fn sticky(self, rule: &Rule, affinity: Option<&Affinity>, to: &[SocketAddr]) -> Vec<Rule> {
        let Some(affinity) = affinity else { return Vec::new() };
        let clients = |endpoint| Sets(self.table).clients(affinity, endpoint).name().to_owned();
        let client = |rule| load(rule, [load_address(SOURCE, WORDS[0])]);
        let known = to.iter().map(|&endpoint| {
            (client(rule.clone()).expr(LookupExpr::new(clients(endpoint), WORDS[0])), endpoint)
        });
        let remember = |(rule, endpoint)| {
            let update = DynsetExpr::new(DynsetOp::Update, clients(endpoint), WORDS[0]);
            send(client(rule).expr(update), endpoint)
        };
        known.chain(spread(rule, to)).map(remember).collect()
    }

    fn not_from_pods(self, rule: Rule) -> Rule {
        if let Some(pods) = self.pods {
            return rule.match_saddr_v4_not(pods.network(), pods.prefix_len());
        }
        let twice = [WORDS[0], WORDS[1]].map(|word| load_address(SOURCE, word));
        load(rule, twice).expr(LookupExpr::new(sets::HAIRPINS, WORDS[0]).invert())
    }

    fn rule(self, chain: &str) -> Rule {
        Rule::new(self.table, chain).family(Family::Inet)
    }

    /// `rules` is given an empty rule of the chain.
    fn block(self, name: &str, rules: impl FnOnce(Rule) -> Result<Vec<Rule>>) -> Result<Block> {
        Ok(Block { name: name.into(), hook: None, rules: rules(self.rule(name))? })
    }
}

fn load(rule: Rule, key: impl IntoIterator<Item = Expr>) -> Rule {
    key.into_iter().fold(match_ipv4(rule), Rule::expr)
}

fn not_local(rule: Rule, flags: FibFlags) -> Rule {
    rule.then(Match::ne(Field::Fib { flags, result: FibResult::AddrType }, RouteType::Local))
}

fn random(modulus: u32, dreg: Register) -> Expr {
    Expr::Numgen { dreg, kind: NumgenKind::Random, modulus, offset: 0 }
}

/// A rule for each endpoint, such that each is as likely as any other to be the first that matches.
fn spread(rule: &Rule, endpoints: &[SocketAddr]) -> impl Iterator<Item = (Rule, SocketAddr)> {
    let count = u32::try_from(endpoints.len()).unwrap_or(u32::MAX);
    (1..=count).rev().zip(endpoints).map(|(left, &endpoint)| {
        let is_zero = Expr::Cmp { sreg: WORDS[0], op: CmpOp::Eq, data: vec![0; 4] };
        (rule.clone().expr(random(left, WORDS[0])).expr(is_zero), endpoint)
    })
}

fn send(rule: Rule, endpoint: SocketAddr) -> Rule {
    rule.nat(NatStatement::dnat(endpoint.ip()).port(endpoint.port()))
}

/// To the address and port that a map has put in the first two words. nlink can say only constants.
fn dnat() -> RawExpr {
    const TYPE: u16 = 1;
    const FAMILY: u16 = 2;
    const ADDRESS_REGISTER: u16 = 3;
    const PORT_REGISTER: u16 = 5;
    let attribute = |(kind, value): (u16, u32)| {
        [&8_u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value.to_be_bytes()].concat()
    };
    let attributes = [
        (TYPE, NatType::Dnat as u32),
        (FAMILY, Family::Ip as u32),
        (ADDRESS_REGISTER, WORDS[0].wire()),
        (PORT_REGISTER, WORDS[1].wire()),
    ];
    RawExpr::new("nat", attributes.map(attribute).concat())
}
