"""Both ends of the call in which a shard borrows pages. The pages themselves travel by NIXL."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from moesaic.core.loans import Keys, Loan, PageExchange, RankMemory, TransferError
from moesaic.core.sequence import Lender
from moesaic.rpc.frames import CLIENT_OPTIONS, credentials
from moesaic.rpc.internal import shard_pb2 as pb
from moesaic.rpc.internal import shard_pb2_grpc

ANSWER_TIMEOUT_S = 10.0
_LONGEST_LOAN_S = 120.0


@asynccontextmanager
async def loan_from(lender: Lender, page_format: str, keys: Keys) -> AsyncIterator[Loan]:
    """Have a shard hold these pages during the block, or raise TransferError."""
    make_stub: Callable[..., Any] = shard_pb2_grpc.ShardServiceStub
    request = pb.LoanRequest(page_format=page_format, pools=[pb.Keys(keys=own) for own in keys])
    async with grpc.aio.insecure_channel(lender.address, options=CLIENT_OPTIONS) as channel:
        call = make_stub(channel).Lend(metadata=credentials(lender.secret), timeout=_LONGEST_LOAN_S)
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await call.write(request)
                answer = await call.read()
            yield Loan(
                [RankMemory(rank.agent, list(rank.addresses)) for rank in answer.ranks],
                [list(pool.places) for pool in answer.pools],
            )
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await call.done_writing()
                await call.read()  # raises, unless the lender has kept its word until now
        except TimeoutError:
            raise TransferError(f"the shard at {lender.address} does not answer") from None
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            said = await call.details()
            raise TransferError(f"the shard at {lender.address} failed: {said}") from None


async def lend(pages: PageExchange | None, page_format: str, context: Any) -> None:
    """Answer a call, and hold the pages until the borrower has said all or has gone."""
    request = await context.read()
    try:
        if pages is None or request is grpc.aio.EOF or request.page_format != page_format:
            raise TransferError("its pages have another format")
        async with pages.lend([list(pool.keys) for pool in request.pools]) as loan:
            ranks = [pb.RankMemory(agent=agent, addresses=at) for agent, at in loan.ranks]
            pools = [pb.Places(places=places) for places in loan.places]
            await context.write(pb.Loan(ranks=ranks, pools=pools))
            await context.read()
    except TransferError as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
